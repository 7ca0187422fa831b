"""A reply while it is being drawn, and how its next token is picked."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import TopKLogitsWarper, TopPLogitsWarper

from act.errors import ActError
from act.inference.protocol import Sample, SamplingParams
from act.models.chat import ChatEncoder

NOT_FINITE = "The model's logits are not finite. If it was trained, it has diverged."


@dataclass
class PartialReply:
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    finished: bool = False

    def is_over(self, sampling: SamplingParams) -> bool:
        return self.finished or len(self.tokens) == sampling.max_tokens

    def extend(
        self,
        tokens: Sequence[int],
        scores: Sequence[float],
        sampling: SamplingParams,
        chat: ChatEncoder,
    ) -> None:
        """Leaves out any tokens that come after the reply's end."""
        stop = sampling.stop
        for token, score in zip(tokens, scores, strict=True):
            if self.is_over(sampling):
                return
            self.tokens.append(token)
            self.logprobs.append(score)
            self.finished = token in chat.stop_ids or (
                stop is not None and stop in chat.decode(self.tokens[-len(stop) :])
            )

    def sample(self, chat: ChatEncoder) -> Sample:
        tokens = tuple(self.tokens)
        return Sample(chat.decode(tokens), tokens, tuple(self.logprobs), not self.finished)


def likeliest(scores: Tensor, sampling: SamplingParams) -> Tensor:
    """The `scores` at the temperature, with -inf for the tokens outside `top_k` and `top_p`."""
    if sampling.top_k:
        scores = TopKLogitsWarper(sampling.top_k)(None, scores)
    return TopPLogitsWarper(sampling.top_p)(None, scores) if sampling.top_p < 1 else scores


def draw(
    logits: Tensor,
    temperature: float,
    generator: torch.Generator,
    sampling: SamplingParams | None = None,
) -> tuple[Tensor, Tensor]:
    """A token for each row, and its log-probability."""
    scores = (logits if temperature in (0, 1) else logits / temperature).log_softmax(-1)
    if temperature == 0:
        tokens = scores.argmax(-1, keepdim=True)
    else:
        # One uniform number a row, where `multinomial` draws one for each word.
        mass = (
            (likeliest(scores, sampling) if sampling else scores)
            .exp()
            .cumsum(-1, dtype=torch.float64)
        )
        point = torch.rand(len(mass), 1, generator=generator, device=mass.device, dtype=mass.dtype)
        tokens = torch.searchsorted(mass, point * mass[:, -1:], right=True)
        tokens.clamp_(max=mass.shape[1] - 1)
    return tokens[:, 0], scores.gather(1, tokens)[:, 0]


def on_host(tokens: Tensor, scores: Tensor) -> tuple[list[Any], list[Any]]:
    scores = scores.cpu()
    if scores.isnan().any():
        raise ActError(NOT_FINITE)
    return tokens.tolist(), scores.tolist()
