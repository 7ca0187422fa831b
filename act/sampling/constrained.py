"""Constrained decoding: among listed replies, or away from barred ones.

A sorted list of token sequences serves as a trie. Those that begin with the reply so far are the
node's subtree, and the prefix that the first shares with the last is forced.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from act.models.chat import ChatEncoder
from act.models.tree import Tokens, common_prefix
from act.sampling.protocol import Constraint, Sample, Sampling
from act.sampling.replies import PartialReply, draw, on_host

NextLogits = Callable[[list[int], list[Tokens]], Tensor]
"""The next token's logits, given the rows that are still running and each one's whole sequence."""


@dataclass
class _Row:
    """`allowed` and `barred` hold only the replies that this one can still become.

    `detour` is the likeliest way off the barred replies so far: its log-probability, the tokens
    that it keeps, and the token that leaves, with that token's log-probability.
    """

    allowed: list[Tokens]
    barred: list[Tokens]
    reply: PartialReply = field(default_factory=PartialReply)
    detour: tuple[float, int, int, float] | None = None

    def following(self, replies: list[Tokens]) -> list[int]:
        at = len(self.reply.tokens)
        return sorted({reply[at] for reply in replies if len(reply) > at})

    def skip_forced(self) -> None:
        """A listed reply is always written whole, whatever the limit on tokens."""
        if self.allowed:
            first, reply = self.allowed[0], self.reply
            forced = first[len(reply.tokens) : common_prefix(first, self.allowed[-1])]
            reply.tokens += forced
            reply.logprobs += [0.0] * len(forced)
            reply.finished = len(reply.tokens) == len(first)

    def note_detour(self, logits: Tensor) -> None:
        scores = logits.log_softmax(-1)
        scores[self.following(self.barred)] = -math.inf
        token = int(scores.argmax())
        score = float(scores[token])
        found = sum(self.reply.logprobs) + score, len(self.reply.tokens), token, score
        self.detour = max(self.detour or found, found)

    def take(self, token: int, score: float, sampling: Sampling, chat: ChatEncoder) -> None:
        reply, at = self.reply, len(self.reply.tokens)
        if self.allowed:
            self.allowed = [one for one in self.allowed if one[at] == token]
            reply.tokens.append(token)
            reply.logprobs.append(score)
            self.skip_forced()
            return
        self.barred = [one for one in self.barred if one[at : at + 1] == (token,)]
        reply.extend([token], [score], sampling, chat)
        if self.barred and reply.finished and self.detour:
            _, kept, token, score = self.detour
            self.barred, self.reply = [], PartialReply(reply.tokens[:kept], reply.logprobs[:kept])
            self.reply.extend([token], [score], sampling, chat)

    def is_over(self, sampling: Sampling) -> bool:
        return self.reply.finished if self.allowed else self.reply.is_over(sampling)


def decode(
    next_logits: NextLogits,
    prompts: Sequence[Tokens],
    constraints: Sequence[Constraint],
    sampling: Sampling,
    chat: ChatEncoder,
    generator: torch.Generator,
) -> list[Sample]:
    """One reply a prompt. The model is asked only where there is a choice of token.

    Among listed replies, log-probabilities are those of the choices left, so a forced token has 0.
    """
    rows = [_Row(sorted(set(one.allowed)), list(one.barred)) for one in constraints]
    for row in rows:
        row.skip_forced()
    while running := [i for i, row in enumerate(rows) if not row.is_over(sampling)]:
        logits = next_logits(running, [(*prompts[i], *rows[i].reply.tokens) for i in running])
        for index, own in zip(running, logits, strict=True):
            row = rows[index]
            if row.allowed:
                choices = row.following(row.allowed)
                kept = own[choices]
                own.fill_(-math.inf)[choices] = kept
            elif row.barred:
                row.note_detour(own)
        drawn = on_host(*draw(logits, sampling.temperature, generator))
        for index, token, score in zip(running, *drawn, strict=True):
            rows[index].take(token, score, sampling, chat)
    return [row.reply.sample(chat) for row in rows]
