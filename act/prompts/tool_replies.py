"""Reads the tool calls in a reply that a model wrote in its template's own form."""

import json
import re
from collections.abc import Iterator
from typing import Any

from act.data.chats import after_thought
from act.data.tool_calls import Call, format_calls, parameters_of

# Hermes, Qwen and Llama name the tool inside an object; newer Mistral models, before it.
_JSON_CALL = re.compile(
    r'\{\s*"(?:name|arguments|parameters)"\s*:|\[TOOL_CALLS\]([\w.-]+)(?:\[CALL_ID\]\w+)?\[ARGS\]'
)
_XML_NAME = re.compile(r"([^<>]+)>\n?")
_DECODER = json.JSONDecoder()


def read_reply(reply: str, tools: str) -> str | None:
    """The reply's calls as an action; else what it says; None if it is empty or a broken call."""
    said = after_thought(reply)
    try:
        xml = said.partition("<tool_call>")[2].lstrip().startswith("<function=")
        calls = list(xml_calls(said, tools) if xml else _json_calls(said))
    except (ValueError, RecursionError):
        return None
    return format_calls(calls) or (None if "<tool_call>" in said else said or None)


def _json_calls(text: str) -> Iterator[Call]:
    at = 0
    while found := _JSON_CALL.search(text, at):
        value, at = _DECODER.raw_decode(text, found.end() if found[1] else found.start())
        name = found[1] or value.get("name")
        arguments = value if found[1] else value.get("arguments", value.get("parameters"))
        if isinstance(name, str) and isinstance(arguments, dict):
            yield name, arguments


def xml_calls(text: str, tools: str) -> Iterator[Call]:
    """Qwen's coder form, where only the tool's schema tells the text 1 from the number."""
    schemas = parameters_of(tools)
    for name, body in _elements(text, "function"):
        declared = schemas.get(name) or {}
        if body.strip() and "<parameter=" not in body:
            # Llama puts one JSON object there.
            if not isinstance(given := json.loads(body), dict):
                raise ValueError("arguments that are no object")
            yield name, given
            continue
        values = _elements(body, "parameter")
        yield name, {key: _typed(value, declared.get(key)) for key, value in values}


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
