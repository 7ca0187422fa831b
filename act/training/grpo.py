"""Rewarded samples into examples."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from act.inference.protocol import Sample
from act.models.tree import Continuation, Tokens
from act.training.advantages import group_advantages
from act.training.example import Example
from act.training.learner import Learner
from act.training.losses import ClippedPolicyLoss, Shaped, WithKl


@dataclass(frozen=True, slots=True)
class Credit:
    """A sampled reply, and how much better than its rivals it did."""

    prompt: Tokens
    sample: Sample
    advantage: float
    weight: float = 1.0


@dataclass(frozen=True)
class Group:
    """The samples of one prompt. A reward is None where it could not be found.

    `about` says, for the log, where the prompt is from. `refinement` is a reply that was drawn
    after a critique, with its reward. `built_in` has the stage's own rewards, whatever a user's
    function made of them.
    """

    prompt: Tokens
    samples: Sequence[Sample]
    rewards: Sequence[float | None]
    about: Mapping[str, Any] = field(default_factory=dict)
    refinement: tuple[Sample, float] | None = None
    built_in: Sequence[float | None] = ()


def grpo_examples(
    learner: Learner,
    groups: Sequence[Group],
    epsilon: float = 0.2,
    beta: float = 0.0,
    standardise: bool = True,
    by_token: bool = False,
    shaping_gamma: float = 0.1,
) -> list[Example]:
    """A group's replies compete with each other. A refinement weighs as much as all of them."""
    credits, shaped = [], []

    def weight(sample: Sample) -> int:
        return len(sample.tokens) if by_token else 1

    for group in groups:
        refined = [group.refinement] if group.refinement else []
        rewards = [*group.rewards, *(reward for _, reward in refined)]
        advantages = group_advantages(rewards, standardise)
        for sample, advantage in zip(group.samples, advantages, strict=False):
            credits.append(Credit(group.prompt, sample, advantage, weight(sample)))
        for sample, _ in refined:
            scored = (Continuation(group.prompt, sample.tokens),) if advantages[-1] else ()
            loss = Shaped(advantages[-1], shaping_gamma)
            shaped.append(Example(scored, loss, weight(sample) * len(group.samples)))
    return clipped_examples(learner, credits, epsilon, beta) + shaped


def clipped_examples(
    learner: Learner, credits: Sequence[Credit], epsilon: float, beta: float
) -> list[Example]:
    """One example a sample, on the ids that were drawn. `beta` needs the learner's reference.

    A sample with no advantage and no KL term has no gradient, so it is counted but not computed.
    """
    examples = []
    for one in credits:
        old = torch.tensor(one.sample.logprobs).to(learner.model.device, non_blocking=True)
        scored = (Continuation(one.prompt, one.sample.tokens),) if one.advantage or beta else ()
        examples.append(
            Example(scored, ClippedPolicyLoss(old, one.advantage, epsilon), one.weight, old)
        )
    if not beta:
        return examples
    references = learner.score_reference([example.continuations[0] for example in examples])
    return [
        replace(example, loss=WithKl(example.loss, reference, beta))
        for example, reference in zip(examples, references, strict=True)
    ]
