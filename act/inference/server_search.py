"""Constrained decoding on a server, which gives log-probabilities and takes no constraint of ours.

The server decodes freely, and reports the log-probabilities of other tokens along its way. Where
it leaves what is allowed, it is asked again from there. A model that keeps to the rules by itself
therefore costs one request a reply.
"""

import heapq
import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import groupby
from operator import itemgetter
from typing import Any

import numpy as np
from llguidance import LLMatcher
from llguidance.hf import from_tokenizer

from act.errors import InputError
from act.inference.protocol import Constraint, Sample, SamplingParams
from act.models.chat import ChatEncoder
from act.models.tree import Tokens, common_prefix

Table = dict[int, float]
"""The log-probabilities of some tokens at one position."""
Continue = Callable[[Tokens, int, Sequence[int]], list[tuple[int, Table]]]
"""Given a reply's start, a limit and tokens to score: each token drawn next, with its position's
table. Without tokens to score, a table has the likeliest."""
_Path = tuple[Tokens, tuple[float, ...]]

# vLLM's MAX_LOGPROB_TOKEN_IDS.
MOST_SCORED = 256
# As in local decoding.
_MOST_DESCENTS = 3


@dataclass
class Search:
    """Searches for one constrained reply."""

    ask: Continue
    sampling: SamplingParams
    chat: ChatEncoder
    draws: random.Random

    def reply(self, constraint: Constraint) -> Sample:
        if not constraint.allowed:
            tokens, logprobs = self._avoiding(constraint)
            return Sample(self.chat.decode(tokens), tokens, logprobs, not self._ended(tokens))
        found = self._among(sorted(set(constraint.allowed)), constraint.ranked)
        best = Sample(self.chat.decode(found[0][0]), *found[0], truncated=False)
        ranking = tuple((tokens, sum(scores)) for tokens, scores in found[: constraint.ranked])
        return replace(best, ranking=ranking)

    def _among(self, replies: list[Tokens], ranked: int) -> list[_Path]:
        """Descends the trie of `replies`, and again from any branch that could still do better."""
        # Every reply has this opening, so its probability decides nothing.
        shared = 0 if ranked else common_prefix(replies[0], replies[-1])
        branches = [(0.0, replies, (0.0,) * shared)]
        found: list[_Path] = []
        known: dict[Tokens, Table] = {}
        to_beat, wanted = -math.inf, ranked or 1
        descents = 1 if self.sampling.temperature else _MOST_DESCENTS
        for _ in range(len(replies) if ranked else descents):
            if not branches:
                break
            _, below, logprobs = heapq.heappop(branches)
            while sum(logprobs) > to_beat and len(logprobs) < len(below[0]):
                at = len(logprobs)
                children = {token: list(some) for token, some in groupby(below, itemgetter(at))}
                table = self._scores(below[0][:at], list(children), below, known)
                chosen = self._pick(table)
                for token in children.keys() - {chosen}:
                    other = (*logprobs, table[token])
                    heapq.heappush(branches, (-sum(other), children[token], other))
                below, logprobs = children[chosen], (*logprobs, table[chosen])
            if sum(logprobs) > to_beat:
                found.append((below[0], logprobs))
                found.sort(key=lambda path: -sum(path[1]))
                to_beat = sum(found[wanted - 1][1]) if len(found) >= wanted else to_beat
        return found

    def _scores(
        self, begun: Tokens, tokens: list[int], ahead: Sequence[Tokens], known: dict[Tokens, Table]
    ) -> Table:
        """Scores `tokens` after `begun`, and adds to `known` what the replies `ahead` will need."""
        later = [token for reply in ahead for token in reply[len(begun) :]]
        most = max((len(reply) - len(begun) for reply in ahead), default=1)
        while missing := [token for token in tokens if token not in known.get(begun, ())]:
            path = begun
            for token, table in self.ask(
                begun, most, [*dict.fromkeys(missing + later)][:MOST_SCORED]
            ):
                known.setdefault(path, {}).update(table)
                path += (token,)
        return {token: known[begun][token] for token in tokens}

    def _avoiding(self, constraint: Constraint) -> _Path:
        """A reply that turns out barred starts again at its likeliest other turning."""
        tokens: Tokens = ()
        logprobs: tuple[float, ...] = ()
        turnings: list[tuple[float, Tokens, tuple[float, ...]]] = []
        grammar = _Grammar(constraint.grammar, self.chat) if constraint.grammar else None

        def is_threatened() -> bool:
            return any(one[: len(tokens)] == tokens for one in constraint.barred)

        while not self._ended(tokens) and len(tokens) < self.sampling.max_tokens:
            for drawn, table in self.ask(tokens, self.sampling.max_tokens - len(tokens), ()):
                if grammar:
                    table = self._grammatical(tokens, table, grammar.allowed(tokens))
                token = drawn if drawn in table else self._pick(table)
                for other in table.keys() - {token} if is_threatened() else ():
                    turned = (*logprobs, table[other])
                    heapq.heappush(turnings, (-sum(turned), (*tokens, other), turned))
                tokens, logprobs = (*tokens, token), (*logprobs, table[token])
                if token != drawn or self._ended(tokens):
                    break
            while self._ended(tokens) and turnings and is_threatened():
                _, tokens, logprobs = heapq.heappop(turnings)
        return tokens, logprobs

    def _grammatical(self, begun: Tokens, likeliest: Table, allowed: np.ndarray) -> Table:
        table = {t: score for t, score in likeliest.items() if t < len(allowed) and allowed[t]}
        return table or self._scores(begun, np.flatnonzero(allowed).tolist(), (), {})

    def _pick(self, table: Table) -> int:
        best = max(table, key=table.__getitem__)
        if not self.sampling.temperature:
            return best
        weights = [math.exp(score - table[best]) for score in table.values()]
        return self.draws.choices(list(table), weights)[0]

    def _ended(self, tokens: Tokens) -> bool:
        if not tokens:
            return False
        stop = self.sampling.stop
        stopped = stop is not None and stop in self.chat.decode(tokens[-len(stop) :])
        return stopped or tokens[-1] in self.chat.stop_ids


class _Grammar:
    """vLLM's own structured outputs cannot go on from a reply's start, nor bar a reply."""

    def __init__(self, grammar: str, chat: ChatEncoder) -> None:
        self._matcher = LLMatcher(vocabulary(chat), grammar, log_level=0)
        self._read: Tokens = ()

    def allowed(self, tokens: Tokens) -> np.ndarray:
        """Returns, for each token of the vocabulary, whether it may come after `tokens`."""
        if tokens[: len(self._read)] != self._read:
            self._matcher.reset()
            self._read = ()
        self._matcher.consume_tokens(list(tokens[len(self._read) :]))
        self._read, bits = tokens, self._matcher.compute_bitmask()
        if self._matcher.is_error():
            reason = self._matcher.get_error().partition("\n")[0]
            raise InputError(
                f"The tools' schemas cannot be enforced: {reason}. Use --decoding free."
            )
        return np.unpackbits(np.frombuffer(bits, np.uint8), bitorder="little")


@lru_cache(4)
def vocabulary(chat: ChatEncoder) -> Any:
    return from_tokenizer(chat.tokenizer, eos_token=sorted(chat.stop_ids))
