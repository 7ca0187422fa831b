"""Tells when two differently worded actions may be the same action."""

import re
from collections.abc import Callable, Sequence

from act.data.records import normalise
from act.data.tool_calls import parse_calls

Canonical = Callable[[str], str]
_WORD = re.compile(r"\w+")


def words(text: str) -> tuple[str, ...]:
    return tuple(_WORD.findall(text.lower()))


def abbreviates(one: Sequence[str], other: Sequence[str]) -> bool:
    """Whether they share a verb, and the shorter is the longer with words left out.

    "move dove to box" abbreviates "move dove egg in inventory to box".
    """
    short, long = (one, other) if len(one) <= len(other) else (other, one)
    remaining = iter(long)
    has_object = len(short) > 1 or len(long) == 1
    return has_object and short[:1] == long[:1] and all(word in remaining for word in short)


def is_alias(one: str, other: str, admissible: Sequence[str] | None, canonical: Canonical) -> bool:
    """Two entries of a complete list of valid actions are never aliases, however alike.

    Nor are tool calls, in which one argument or word fewer makes another call.
    """
    if parse_calls(one) or parse_calls(other):
        return False
    if not abbreviates(words(canonical(one)), words(canonical(other))):
        return False
    return not {normalise(one), normalise(other)} <= set(map(normalise, admissible or ()))
