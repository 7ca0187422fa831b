"""Tool calls as actions: `name({"argument": 1})`, with parallel calls one a line."""

import json
import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

Call = tuple[str, dict[str, Any]]

_CALL = re.compile(r"\s*([^\s(){}]+)\s*\(\s*(?=\{)")
_CLOSING = re.compile(r"\s*\)\s*")
_DECODER = json.JSONDecoder()


def format_calls(calls: Iterable[tuple[str, Mapping[str, Any]]], sort_keys: bool = False) -> str:
    """A model reads and writes keys in their own order. They are sorted to compare and to store."""
    return "\n".join(
        f"{name}({json.dumps(arguments, sort_keys=sort_keys, ensure_ascii=False)})"
        for name, arguments in calls
    )


def parse_calls(action: str) -> list[Call] | None:
    """The calls that make up the whole of `action`, or None if it is anything else."""
    calls: list[Call] = []
    at = 0
    while opening := _CALL.match(action, at):
        try:
            arguments, at = _DECODER.raw_decode(action, opening.end())
        except (ValueError, RecursionError):
            return None
        if not (closing := _CLOSING.match(action, at)):
            return None
        calls.append((opening[1], arguments))
        at = closing.end()
    return calls if calls and at == len(action) else None


def miswritten_call(action: str, tools: str) -> bool:
    """Whether `action` begins as a call of one of `tools`, such as `ping()`, and is none."""
    name, bracket, _ = action.strip().partition("(")
    listed = (tool.get("function", tool) for tool in json.loads(tools))
    is_tool = any(isinstance(one, dict) and one.get("name") == name for one in listed)
    return bool(bracket) and is_tool and parse_calls(action) is None


@lru_cache(4096)
def canonical_calls(action: str) -> str | None:
    """One text for calls that differ only in spacing, order or the spelling of whole numbers."""
    calls = parse_calls(action)
    if calls is None:
        return None
    plain = ((name, json.loads(json.dumps(values), parse_float=_number)) for name, values in calls)
    return "\n".join(sorted(format_calls([call], sort_keys=True) for call in plain))


@lru_cache(64)
def parameters_of(tools: str) -> dict[str, dict[str, Any]]:
    """The schema of each parameter of each tool that lists them, from the JSON of the tools."""
    found = {}
    for tool in json.loads(tools):
        function = tool.get("function", tool)
        schema = function.get("parameters") if isinstance(function, dict) else None
        if isinstance(schema, dict) and isinstance(schema.get("properties"), dict):
            found[str(function.get("name"))] = schema["properties"]
    return found


def _number(text: str) -> float:
    value = float(text)
    return int(value) if value.is_integer() else value
