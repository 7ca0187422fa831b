"""Decoding that can go back: among listed replies, or away from barred ones.

Each reply is a generator. It yields the tokens that the model should read after the prompt, with
how many of the last positions it wants scored, and is sent their log-probabilities. `decode` runs
all the replies of a batch in step.
"""

import heapq
import math
from collections.abc import Callable, Generator, Sequence
from dataclasses import replace
from itertools import groupby
from operator import itemgetter

import torch
from torch import Tensor

from act.errors import ActError
from act.inference.grammar import GrammarMask
from act.inference.protocol import Constraint, Sample, SamplingParams
from act.inference.replies import NOT_FINITE, PartialReply, draw
from act.models.chat import ChatEncoder
from act.models.tree import Tokens, common_prefix

Logits = Callable[[list[int], list[Tokens], list[int]], Tensor]
"""Given rows, their whole sequences and counts: the logits at that many last positions of each."""
_Search = Generator[tuple[Tokens, int], Tensor, list[PartialReply]]
_Pick = Callable[[Tensor], int]

# A trained model needs a second descent now and then. An untrained one would try every action.
_MOST_DESCENTS = 3


def decode(
    logits_of: Logits,
    prompts: Sequence[Tokens],
    constraints: Sequence[Constraint],
    sampling: SamplingParams,
    chat: ChatEncoder,
    generator: torch.Generator,
) -> list[Sample]:
    """One reply a prompt. Its log-probabilities are the model's own, without the constraint."""

    def pick(scores: Tensor) -> int:
        return int(draw(scores[None], 1, generator)[0] if sampling.temperature else scores.argmax())

    descents = 1 if sampling.temperature else _MOST_DESCENTS
    searches = [
        _among(sorted(set(one.allowed)), pick, descents, one.ranked)
        if one.allowed
        else _avoiding(one, pick, sampling, chat)
        for one in constraints
    ]
    replies: dict[int, list[PartialReply]] = {}
    asked = {row: next(search) for row, search in enumerate(searches)}
    while asked:
        rows, counts = list(asked), [count for _, count in asked.values()]
        logits = logits_of(rows, [prompts[row] + asked[row][0] for row in rows], counts)
        scores = (logits / (sampling.temperature or 1)).log_softmax(-1)
        if scores[:, 0].isnan().any():
            raise ActError(NOT_FINITE)
        for row, own in zip(rows, scores.split(counts), strict=True):
            try:
                asked[row] = searches[row].send(own)
            except StopIteration as ended:
                replies[row] = ended.value
                del asked[row]
    samples = []
    for row, one in enumerate(constraints):
        ranking = ((tuple(r.tokens), sum(r.logprobs)) for r in replies[row][: one.ranked])
        samples.append(replace(replies[row][0].sample(chat), ranking=tuple(ranking)))
    return samples


def _among(replies: list[Tokens], pick: _Pick, descents: int, ranked: int) -> _Search:
    """Walks the trie of `replies`, which are sorted. A run of forced tokens takes a single pass.

    Token by token, a model that begins `take` with an absent object in mind would be forced to take
    another. So a reply counts by its whole probability, and the search descends again from any
    branch that could still beat it. A reply is written whole, whatever the limit on tokens. The
    `ranked` likeliest are exact, however many descents that takes.
    """
    # A branch is its negated log-probability, its replies, and the scores of its tokens so far.
    branches: list[tuple[float, list[Tokens], list[float]]] = [(0.0, replies, [])]
    found: list[PartialReply] = []
    to_beat, wanted = -math.inf, ranked or 1
    # Every reply has this opening, so its probability decides nothing.
    opening = 0 if ranked else min(common_prefix(replies[0], replies[-1]), len(replies[0]) - 1)
    for _ in range(len(replies) if ranked else descents):
        if not branches or -branches[0][0] <= to_beat:
            break
        _, below, logprobs = heapq.heappop(branches)
        logprobs = logprobs or [0.0] * opening
        while sum(logprobs) > to_beat or not found:
            first, known = below[0], len(logprobs)
            if known == len(first):
                found.append(PartialReply(list(first), logprobs, True))
                found.sort(key=lambda reply: -sum(reply.logprobs))
                to_beat = sum(found[wanted - 1].logprobs) if len(found) >= wanted else to_beat
                break
            forced = min(common_prefix(first, below[-1]), len(first) - 1)
            scores = yield first[:forced], forced - known + 1
            logprobs = logprobs + scores[range(forced - known), list(first[known:forced])].tolist()
            children = [(t, list(some)) for t, some in groupby(below, itemgetter(forced))]
            offered = scores[-1, [token for token, _ in children]]
            chosen = pick(offered)
            options = [
                (-sum(logprobs) - score, some, [*logprobs, score])
                for (_, some), score in zip(children, offered.tolist(), strict=True)
            ]
            _, below, logprobs = options.pop(chosen)
            for option in options:
                heapq.heappush(branches, option)
    return found


def _avoiding(
    constraint: Constraint, pick: _Pick, sampling: SamplingParams, chat: ChatEncoder
) -> _Search:
    """Decodes freely. A reply that turns out barred starts again at its likeliest other turning."""
    reply, barred = PartialReply(), constraint.barred
    mask = GrammarMask(constraint.grammar, chat) if constraint.grammar else None
    # Each has its negated log-probability, its tokens and their scores.
    turnings: list[tuple[float, list[int], list[float]]] = []

    def ahead() -> list[Tokens]:
        return [one for one in barred if list(one[: len(reply.tokens)]) == reply.tokens]

    while not reply.is_over(sampling):
        (scores,) = yield tuple(reply.tokens), 1
        scores = mask.applied(reply.tokens, scores) if mask else scores
        token = pick(scores)
        if threats := len(ahead()):
            # Enough that one of them begins no barred reply.
            for other in set(scores.topk(min(threats + 1, len(scores))).indices.tolist()) - {token}:
                logprobs = [*reply.logprobs, float(scores[other])]
                if logprobs[-1] > -math.inf:
                    heapq.heappush(turnings, (-sum(logprobs), [*reply.tokens, other], logprobs))
        reply.extend([token], [float(scores[token])], sampling, chat)
        while reply.finished and turnings and ahead():
            _, tokens, logprobs = heapq.heappop(turnings)
            reply = PartialReply()
            reply.extend(tokens, logprobs, sampling, chat)
    return [reply]
