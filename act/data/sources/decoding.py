"""Bytes into JSON values, within limits."""

import json
from typing import Any

MAX_DEPTH = 100
_TOO_DEEP = f"the JSON is nested more than {MAX_DEPTH} levels deep, which is the limit"


class BrokenRecord(Exception):
    """One record cannot be read. The message is a clause, and the caller adds the place."""


def parse_json(text: str, as_typed: bool = False) -> Any:
    """Raises `json.JSONDecodeError` for bad syntax, so that the caller can say where it is.

    With `as_typed`, a number with a decimal point stays text, so that 2.50 keeps its zero.
    """
    try:
        value = json.loads(text, parse_float=str if as_typed else None)
    except RecursionError:
        raise BrokenRecord(_TOO_DEEP) from None
    except json.JSONDecodeError:
        raise
    except ValueError:
        raise BrokenRecord("a number has too many digits") from None
    if text.count("[") + text.count("{") > MAX_DEPTH:
        _check_depth(value)
    return value


def _check_depth(value: Any) -> None:
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(MAX_DEPTH):
        level = [
            child
            for parent in level
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(child, (dict, list))
        ]
        if not level:
            return
    raise BrokenRecord(_TOO_DEEP)
