"""Finds the prompts that decide the limit on their length, without tokenising them all."""

from collections.abc import Iterator
from heapq import nlargest

from act.data.pairs import PairSet
from act.data.records import Episode
from act.prompts.messages import dropped_requests

Place = tuple[Episode, int, str]
"""An episode, a step of it, and any question that is asked there."""

_MEASURED = 64
# More than a template and act's instructions add to a prompt.
_FRAME_BYTES = 1024
# This stands in for the words of a judge's question, and has more tokens than any built-in one.
_INSTRUCTIONS = " a" * 64


def longest_prompts(data: PairSet, limit: int) -> list[Place]:
    """Returns the prompts that are longest without history, if they may exceed `limit` tokens."""
    found = nlargest(_MEASURED, _places(data), key=fixed_bytes)
    return [place for place in found if fixed_bytes(place) + _FRAME_BYTES > limit]


def fixed_bytes(place: Place) -> int:
    """Returns the size of what a prompt holds even when it has lost all its history."""
    episode, index, question = place
    step = episode.steps[index]
    texts = episode.system, episode.tools or "", episode.goal, step.observation, question
    listed = *dropped_requests(episode.state(index), index), *(step.admissible or ())
    return sum(len(text.encode(errors="replace")) for text in (*texts, *listed))


def _places(data: PairSet) -> Iterator[Place]:
    for episode in data.episodes.values():
        yield from ((episode, index, "") for index in range(len(episode.steps)))
    for pair in data.pairs:
        question = f"{pair.expert}\n{pair.alternative}{_INSTRUCTIONS}"
        yield data.episodes[pair.episode_id], pair.step, question
