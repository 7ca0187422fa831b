"""Swaps values, such as "mug" and "pen", wherever they stand as whole words."""

import re
from collections.abc import Iterable
from dataclasses import replace

from act.data.records import Episode, Pair, Step

WORD = re.compile(r"\w+")


def whole_words(*values: str) -> re.Pattern[str]:
    """Builds a regex that matches any of `values` as whole words, with one capture group each.

    A match may directly follow a JSON escape for a newline or tab. Case is ignored, except for
    all-capital values, so that the state code "OR" does not match the word "or".
    """
    forms = ("((?-i:{}))" if one.isalpha() and one.isupper() else "({})" for one in values)
    groups = "|".join(map(str.format, forms, map(re.escape, values)))
    return re.compile(rf"(?:(?<=\\[nt])|(?<!\w))(?:{groups})(?!\w)", re.IGNORECASE)


def words_of(value: str) -> str:
    """Returns the words in lower case and without punctuation, which is how values compare."""
    return " ".join(WORD.findall(value.lower()))


class Exchange:
    """Swaps pairs of values, such as "mug" and "pen", throughout a text, episode or action pair."""

    def __init__(self, couples: Iterable[tuple[str, str]] = ()) -> None:
        self.couples = list(couples)
        both_ways = [*self.couples, *((second, first) for first, second in self.couples)]
        self._longest_first = sorted(both_ways, key=lambda couple: -len(couple[0]))
        self._pattern = whole_words(*(value for value, _ in self._longest_first))

    def __call__(self, text: str) -> str:
        return self._pattern.sub(self._other, text) if self.couples else text

    def values_in(self, text: str) -> set[str]:
        """Returns those of the swapped values that occur in `text`, in lower case."""
        return {words_of(match[0]) for match in self._pattern.finditer(text) if self.couples}

    def _other(self, match: re.Match[str]) -> str:
        value, other = self._longest_first[(match.lastindex or 1) - 1]
        if match[0] == value:
            return other
        if match[0].islower():
            return other.lower()
        return other.upper() if match[0].isupper() else other[0].upper() + other[1:]

    def episode(self, episode: Episode) -> Episode:
        if not self.couples:
            return episode
        steps = tuple(map(self._step, episode.steps))
        return replace(episode, goal=self(episode.goal), steps=steps)

    def pair(self, pair: Pair) -> Pair:
        return replace(pair, expert=self(pair.expert), alternative=self(pair.alternative))

    def _step(self, step: Step) -> Step:
        return replace(
            step,
            observation=self(step.observation),
            action=self(step.action),
            admissible=step.admissible and tuple(map(self, step.admissible)),
            results=tuple(map(self, step.results)),
            thought=self(step.thought),
            said=self(step.said),
        )
