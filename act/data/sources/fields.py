"""The one way to read a user's field: case and surrounding space do not matter."""

import re
import unicodedata
from collections.abc import Mapping
from typing import Any, TypeVar

from act.data.sources.decoding import BrokenRecord

T = TypeVar("T")

_TRUTH = {
    **dict.fromkeys(("true", "yes", "y", "1", "1.0"), True),
    **dict.fromkeys(("false", "no", "n", "0", "0.0"), False),
}
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_INDEX = re.compile(r"-?\d{1,9}")


class UnknownValue(BrokenRecord):
    """A value of an enumerated field that has no meaning yet. `setting` can give it one."""

    def __init__(self, field: str, value: object, setting: str, meanings: str) -> None:
        self.value, self.setting, self.meanings = folded(value)[:40], setting, meanings
        super().__init__(f"the {field} {self.value!r} is not {meanings}")


def folded(value: object) -> str:
    """`Timed out ` and `timed-out` both become `timed_out`."""
    return "_".join(unicodedata.normalize("NFKC", str(value)).casefold().replace("-", " ").split())


def words_in(key: str) -> list[str]:
    """`taskSuccess` and `TASK_SUCCESS` both become `task` and `success`."""
    return [word.lower() for word in _WORD.findall(key)]


def with_folded_keys(record: dict[str, Any]) -> dict[str, Any]:
    """The record with each key also in its folded form."""
    if all(key.islower() and key.isidentifier() for key in record):
        return record
    found = dict(record)
    for key, value in record.items():
        name = folded(key)
        if found.get(name) is None:
            found[name] = value
        elif value is not None and found[name] is not value and found[name] != value:
            raise BrokenRecord(f"the field {name!r} is given twice, with different values")
    return found


def truth(value: object) -> bool | None:
    """None for a value that is neither true nor false."""
    return _TRUTH.get(folded(value))


def meaning(value: object, known: Mapping[str, T], own: Mapping[str, T]) -> T:
    """Raises `KeyError` if neither the user's `own` table nor the `known` one has the value."""
    mine = {folded(key): meant for key, meant in own.items()}
    return mine[name] if (name := folded(value)) in mine else known[name]


def nested(record: Any, path: str) -> Any:
    """The value at a path such as `info.task.0` or `steps.-1`, or None. A key may hold dots."""
    if isinstance(record, dict) and path in record:
        return record[path]
    for key in path.split("."):
        if isinstance(record, list) and _INDEX.fullmatch(key):
            record = record[int(key)] if -len(record) <= int(key) < len(record) else None
        elif isinstance(record, dict):
            record = next((v for k, v in record.items() if folded(k) == folded(key)), None)
        else:
            return None
    return record
