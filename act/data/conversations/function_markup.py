"""Reads calls that a log holds as `<function=...>` markup."""

import json
import re
from collections.abc import Iterator
from typing import Any

from act.data.tool_calls import Call, parameters_of

_XML_NAME = re.compile(r"([^<>]+)>\n?")


def xml_calls(text: str, tools: str) -> Iterator[Call]:
    """Qwen's coder form, where only the tool's schema tells the text 1 from the number."""
    for name, body in _elements(text, "function"):
        if body.strip() and "<parameter=" not in body:
            # Llama puts one JSON object there.
            if not isinstance(given := json.loads(body), dict):
                raise ValueError("arguments that are no object")
            yield name, given
            continue
        yield typed((name, dict(_elements(body, "parameter"))), tools)


def typed(call: Call, tools: str) -> Call:
    """A call whose arguments were all written as text, with the types of its tool's schema."""
    declared = parameters_of(tools).get(call[0]) or {}
    return call[0], {key: _typed(text, declared.get(key)) for key, text in call[1].items()}


def _elements(text: str, tag: str) -> Iterator[tuple[str, str]]:
    for part in text.split(f"<{tag}=")[1:]:
        inside, closed, _ = part.partition(f"</{tag}>")
        name = _XML_NAME.match(inside)
        if not (closed and name):
            raise ValueError(f"an unfinished {tag}")
        yield name[1], inside[name.end() :].removesuffix("\n")


def _kinds(schema: Any) -> set[str]:
    if not isinstance(schema, dict):
        return set()
    named = schema.get("type", [])
    options = schema.get("anyOf") or schema.get("oneOf") or []
    return set(map(str, named if isinstance(named, list) else [named])).union(*map(_kinds, options))


def _typed(text: str, schema: Any) -> Any:
    kinds = _kinds(schema)
    if "null" in kinds and text in ("null", "None"):
        return None
    if kinds - {"null"} == {"string"}:
        return text
    try:
        spelt = text.lower() if text in ("True", "False") else text
        value = json.loads(spelt)
    except ValueError:
        return text
    # Without a schema, text is converted only if it would be written the same again.
    plain = not isinstance(value, dict | str) and json.dumps(value) == spelt
    return value if kinds or plain else text
