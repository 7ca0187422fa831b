"""Token sequences as a prefix tree, so that a shared token is computed once."""

from bisect import bisect_left, insort
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Tokens = tuple[int, ...]
Indices = NDArray[np.int64]


@dataclass(frozen=True, slots=True)
class Continuation:
    """Tokens to be scored after a prompt. Neither is empty."""

    prompt: Tokens
    tokens: Tokens

    @property
    def inputs(self) -> Tokens:
        """What the model must read: the last token is only predicted."""
        return self.prompt + self.tokens[:-1]


@dataclass(frozen=True)
class PrefixTree:
    """Nodes in depth-first order, so node `j` is `i` or its ancestor iff `j <= i < ends[j]`.

    A node's depth is its position in every sequence through it. `paths[s]` lists the nodes of the
    `s`-th sequence given.
    """

    tokens: Indices
    depths: Indices
    ends: Indices
    paths: list[Indices]

    @classmethod
    def build(cls, sequences: Sequence[Tokens], share: bool = True) -> "PrefixTree":
        tokens: list[int] = []
        ends = np.empty(sum(map(len, sequences)), np.int64)
        depths = np.empty_like(ends)
        path = np.empty(0, np.int64)
        paths = [path] * len(sequences)
        previous: Tokens = ()
        for index in sorted(range(len(sequences)), key=sequences.__getitem__):
            sequence = sequences[index]
            shared = common_prefix(previous, sequence) if share else 0
            ends[path[shared:]] = len(tokens)
            added = np.arange(len(tokens), len(tokens) + len(sequence) - shared)
            depths[added] = np.arange(shared, len(sequence))
            tokens.extend(sequence[shared:])
            paths[index] = path = np.concatenate([path[:shared], added])
            previous = sequence
        ends[path] = size = len(tokens)
        return cls(np.array(tokens, np.int64), depths[:size], ends[:size], paths)

    def __len__(self) -> int:
        return len(self.tokens)


def common_prefix(first: Tokens, second: Tokens) -> int:
    """The number of leading tokens that agree. Bisection keeps the comparisons out of Python."""
    low, high = 0, min(len(first), len(second))
    while low < high:
        middle = (low + high + 1) // 2
        if first[low:middle] == second[low:middle]:
            low = middle
        else:
            high = middle - 1
    return low


def longest_match(ordered: Sequence[Tokens], sequence: Tokens) -> tuple[int, int]:
    """The length of the longest prefix shared with one of `ordered`, and the index of that one."""
    at = bisect_left(ordered, sequence)
    neighbours = range(max(at - 1, 0), min(at + 1, len(ordered)))
    return max(((common_prefix(ordered[i], sequence), i) for i in neighbours), default=(0, 0))


def pack(groups: Sequence[Sequence[Tokens]], budget: int, share: bool) -> Iterator[list[int]]:
    """Splits groups of sequences into micro-batches of at most `budget` computed tokens.

    Yields indices of groups. A group is never split, so one above the budget goes alone. Without
    `share`, sequences count as rows padded to the longest.
    """
    members: list[int] = []
    held: list[Tokens] = []
    distinct = longest = 0

    def add(group: Sequence[Tokens]) -> int:
        nonlocal distinct, longest
        for sequence in group:
            distinct += len(sequence) - longest_match(held, sequence)[0]
            longest = max(longest, len(sequence))
            insort(held, sequence)
        return distinct if share else longest * len(held)

    for index in sorted(range(len(groups)), key=lambda i: groups[i][0]):
        if add(groups[index]) > budget and members:
            yield members
            members, held, distinct, longest = [], [], 0, 0
            add(groups[index])
        members.append(index)
    if members:
        yield members
