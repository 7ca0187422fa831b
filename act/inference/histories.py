"""Scores replies in running episodes, reading only what each episode has added since last time."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch

from act.inference.prefill import Prefill, prefill
from act.models import memory
from act.models.language_model import SHORTER, LanguageModel
from act.models.tree import Continuation, Tokens, common_prefix

_MOST_BYTES = 2 << 30
# A question follows the history, and the next step's prompt has other tokens in its place.
_QUESTION_TOKENS = 96


class HistoryCache:
    """A prefix cache with an entry for each episode. The least recently used ones give way."""

    def __init__(self, model: LanguageModel) -> None:
        self._model = model
        self._entries: list[Prefill] = []
        self.computed_tokens = 0
        memory.caches.add(self)

    def free_caches(self) -> None:
        self._entries = []

    @torch.no_grad()
    @memory.memory_advice("scoring", SHORTER)
    def totals(self, replies: Sequence[Continuation], tokens: int) -> list[float]:
        """Returns each reply's log-probability, computed in passes of at most `tokens`."""
        found: dict[int, float] = {}
        longest = max((len(one.prompt) + len(one.tokens) for one in replies), default=0)
        if self._model.scoring_tokens(longest) < longest:
            # A policy's episodes may have filled the GPU.
            memory.free_caches()
        tokens = self._model.scoring_tokens(tokens)
        for rows in _by_episode(replies):
            for members in self._model.microbatches([[replies[row]] for row in rows], tokens):
                own = [rows[member] for member in members]
                found.update(zip(own, self._score([replies[row] for row in own]), strict=True))
        return [found[row] for row in range(len(replies))]

    def _score(self, replies: Sequence[Continuation]) -> list[float]:
        model, lengths = self._model, [len(one.tokens) for one in replies]
        with model.precision():
            read = prefill(model, [one.inputs for one in replies], self._take(replies[0]), lengths)
        self.computed_tokens += read.computed_tokens
        self._entries.append(read)
        most = min(_MOST_BYTES, model.free_bytes())
        while len(self._entries) > 1 and sum(map(_size, self._entries)) > most:
            del self._entries[0]
        targets = model.tensor(np.concatenate([one.tokens for one in replies]))
        scores = model.head.score(read.last_hidden, targets, 1.0).logprobs
        return torch.stack([part.sum() for part in scores.split(lengths)]).tolist()

    def _take(self, reply: Continuation) -> Prefill | None:
        """The entry that shares most. It stays, if it is of another episode that begins alike."""
        shared = [common_prefix(entry.prompts[0], reply.prompt) for entry in self._entries]
        if not shared:
            return None
        best = shared.index(max(shared))
        entry = self._entries[best]
        if len(entry.prompts[0]) - shared[best] <= _QUESTION_TOKENS:
            return self._entries.pop(best)
        return replace(entry, states=dict(entry.states))


def _by_episode(replies: Sequence[Continuation]) -> Iterator[list[int]]:
    """Neighbours belong together if the later prompt holds all of the earlier's history."""
    rows: list[int] = []
    before: Tokens = ()
    for row, reply in enumerate(replies):
        if len(before) - common_prefix(before, reply.prompt) > _QUESTION_TOKENS:
            yield rows
            rows = []
        rows.append(row)
        before = reply.prompt
    yield rows


def _size(entry: Prefill) -> int:
    return sum(state.nbytes for pair in entry.states.values() for state in pair)
