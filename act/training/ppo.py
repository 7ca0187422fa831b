"""Rewarded replies into PPO's examples, for a policy and a value model."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from act.models.tree import Continuation
from act.training.advantages import generalised_advantages
from act.training.example import Example
from act.training.losses import ClippedPolicyLoss, Regression

_KL_GAIN, _LARGEST_KL_ERROR = 0.1, 0.2
_EPSILON = 1e-8


@dataclass(frozen=True)
class Rollout:
    """For each token: its log-probability as drawn, the reference's, and the value before it."""

    reply: Continuation
    reward: float
    sampler_logprobs: Tensor
    reference: Tensor
    values: Tensor

    @property
    def kl(self) -> Tensor:
        return self.sampler_logprobs - self.reference


def ppo_examples(
    rollouts: Sequence[Rollout], beta: float, discount: float, decay: float, epsilon: float
) -> list[tuple[Example, Example]]:
    """The policy's and the value model's for each rollout. Both average over tokens.

    Every token pays β times its KL estimate, and the last gets the reward. Advantages are
    standardised over all tokens.
    """
    advantages = []
    for one in rollouts:
        rewards = (-beta * one.kl).tolist()
        rewards[-1] += one.reward
        found = generalised_advantages(rewards, one.values.tolist(), discount, decay)
        advantages.append(one.values.new_tensor(found))
    spread, centre = torch.std_mean(torch.cat(advantages), correction=0)
    examples = []
    for one, advantage in zip(rollouts, advantages, strict=True):
        clipped = ClippedPolicyLoss(
            one.sampler_logprobs, (advantage - centre) / (spread + _EPSILON), epsilon
        )
        losses = clipped, Regression(advantage + one.values)
        policy, value = (Example((one.reply,), loss, len(advantage)) for loss in losses)
        examples.append((policy, value))
    return examples


def adapted_beta(beta: float, kl: float, target: float) -> float:
    """β(1 + 0.1 clip(KL / target - 1, ±0.2))"""
    return beta * (1 + _KL_GAIN * max(-_LARGEST_KL_ERROR, min(kl / target - 1, _LARGEST_KL_ERROR)))
