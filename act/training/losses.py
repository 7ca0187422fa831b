"""Losses. Each holds its own data, so that one update can mix them."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from act.data.records import Pair, State
from act.judges.direct import DirectJudge
from act.models.tree import Continuation
from act.prompts.renderer import Renderer
from act.training.example import Example, Loss

# Beyond this log-ratio, exp continues as a straight line, so that it cannot overflow.
_LARGEST_LOG_RATIO = 20.0


@dataclass(frozen=True)
class NllLoss:
    """Mean negative log-likelihood of the tokens."""

    def __call__(self, logprobs: Sequence[Tensor]) -> Tensor:
        return -torch.cat(list(logprobs)).mean()


def sft_examples(replies: Iterable[Continuation]) -> list[Example]:
    """Supervised examples in which every token weighs the same."""
    return [Example((reply,), NllLoss(), len(reply.tokens)) for reply in replies]


@dataclass(frozen=True)
class ClippedPolicyLoss:
    """For one sample: -mean min(ρA, clip(ρ, 1 - ε, 1 + ε)A), with ρ = π / π_old a token.

    GRPO has one advantage for the sample, and PPO one for each token.
    """

    old_logprobs: Tensor
    advantage: float | Tensor
    epsilon: float = 0.2

    def __call__(self, logprobs: Sequence[Tensor]) -> Tensor:
        ratio = _bounded_exp(logprobs[0] - self.old_logprobs)
        clipped = ratio.clamp(1 - self.epsilon, 1 + self.epsilon)
        return -torch.minimum(ratio * self.advantage, clipped * self.advantage).mean()


@dataclass(frozen=True)
class Shaped:
    """-mean A p / (p + γ), for tokens that were drawn under another prompt than they are scored."""

    advantage: float
    gamma: float

    def __call__(self, logprobs: Sequence[Tensor]) -> Tensor:
        return -self.advantage * (logprobs[0] - math.log(self.gamma)).sigmoid().mean()


@dataclass(frozen=True)
class Regression:
    """Half the mean squared error of a value model, whose scores are values."""

    returns: Tensor

    def __call__(self, logprobs: Sequence[Tensor]) -> Tensor:
        return (logprobs[0] - self.returns).square().mean() / 2


@dataclass(frozen=True)
class WithKl:
    """Adds β times the mean of exp(d) - d - 1, with d = log π_ref - log π: a KL estimate."""

    loss: Loss
    reference_logprobs: Tensor
    beta: float

    def __call__(self, logprobs: Sequence[Tensor]) -> Tensor:
        gap = self.reference_logprobs - torch.cat(list(logprobs))
        return self.loss(logprobs) + self.beta * (_bounded_exp(gap) - gap - 1).mean()


def judging_examples(
    judge: DirectJudge, renderer: Renderer, cases: Iterable[tuple[State, Pair]], weight: float = 1
) -> list[Example]:
    """Returns one example for each pair, to train a direct judge."""
    return [Example(judge.answers(renderer, *case), judge.example_loss, weight) for case in cases]


@dataclass(frozen=True)
class DpoLoss:
    """DPO: -log σ(β(Δ - Δ_ref)), with Δ the first reply's log-probability less the second's."""

    reference_margin: Tensor
    beta: float

    def __call__(self, logprobs: Sequence[Tensor]) -> Tensor:
        margin = logprobs[0].sum() - logprobs[1].sum()
        return -torch.nn.functional.logsigmoid(self.beta * (margin - self.reference_margin))


def _bounded_exp(log_ratio: Tensor) -> Tensor:
    bounded = log_ratio.clamp(max=_LARGEST_LOG_RATIO)
    return bounded.exp() * (1 + (log_ratio - bounded))
