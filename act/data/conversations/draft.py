"""What a reader makes of one record, and the checks that the readers share."""

import json
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from act.data.records import Step
from act.data.sources.decoding import BrokenRecord, parse_json

_KINDS: dict[type, str] = {str: "text", list: "a list", dict: "an object"}


@dataclass(frozen=True, slots=True)
class Record:
    """One episode as the log has it. `fields` is a `BrokenRecord` if it is not even that."""

    where: str
    fields: dict[str, Any] | BrokenRecord
    file: str = ""


@dataclass(slots=True)
class Draft:
    """An episode that has no id or split yet."""

    format: str
    steps: list[Step]
    goal: str = ""
    system: str = ""
    tools: str | None = None
    task: str = ""
    outcome: Mapping[str, Any] | None = None
    """Takes the place of the record's fields as the source of `success` and `score`."""
    fields: Mapping[str, Any] = field(default_factory=dict)
    """The record's own, with what an adapter found in it."""
    left_out: Counter[str] = field(default_factory=Counter)
    rejected: tuple[int, str] | None = None
    """A ready-made pair's step and alternative."""
    spoilt: set[int] = field(default_factory=set)
    """The steps that were cut off or refused. No other record of them is to be learnt either."""
    only_talk: bool = False
    """A chat with neither calls nor labelled actions, which could belong to either kind of log."""

    def spoil(self, reason: str) -> None:
        """Keeps the last step as history only."""
        if self.steps and len(self.steps) - 1 not in self.spoilt:
            self.spoilt.add(len(self.steps) - 1)
            self.steps[-1] = replace(self.steps[-1], masked=True)
            self.left_out[reason] += 1


def decoded(value: Any, subject: str) -> Any:
    """Logs often hold a nested value as its JSON text."""
    try:
        return parse_json(value) if isinstance(value, str) else value
    except json.JSONDecodeError as error:
        raise BrokenRecord(f"{subject} is not valid JSON ({error.msg})") from None


def expect(value: Any, kind: type, subject: str) -> Any:
    if not isinstance(value, kind):
        found = "is missing" if value is None else f"is {repr(value)[:40]}"
        raise BrokenRecord(f"{subject} must be {_KINDS[kind]}, but {found}")
    return value


def first_of(record: Mapping[str, Any], *keys: str) -> Any:
    """The first of these fields that is not null."""
    for key in keys:
        if (value := record.get(key)) is not None:
            return value
    return None
