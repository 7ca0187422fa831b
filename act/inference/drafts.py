"""Guesses at greedy replies, from the prompts themselves.

The states of one episode are asked together, and each later one holds the action taken in the one
before. As far as a model's reply agrees with that, reading the prompts has already computed it.
"""

from collections.abc import Collection, Sequence
from itertools import pairwise

from act.models.tree import Tokens

_LONGEST = 64


def drafts(prompts: Sequence[Tokens], stop_ids: Collection[int], limit: int) -> list[Tokens]:
    """Returns, for each prompt, how a longer prompt goes on from it to the end of that turn."""
    found = {}
    for prompt, longer in pairwise(sorted(set(prompts))):
        if longer[: len(prompt)] == prompt:
            rest = longer[len(prompt) :][: min(limit - 1, _LONGEST)]
            found[prompt] = rest[: next((i for i, t in enumerate(rest) if t in stop_ids), None)]
    return [found.get(prompt, ()) for prompt in prompts]
