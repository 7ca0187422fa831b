"""Rewarded samples into examples."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from act.models.tree import Continuation, Tokens
from act.sampling.protocol import Sample
from act.training.advantages import group_advantages
from act.training.example import Example
from act.training.learner import Learner
from act.training.losses import Clipped, WithKl


@dataclass(frozen=True, slots=True)
class Credit:
    """A sampled reply, and how much better than its rivals it did."""

    prompt: Tokens
    sample: Sample
    advantage: float
    weight: float = 1.0


def grpo_examples(
    learner: Learner,
    prompts: Sequence[Tokens],
    groups: Sequence[Sequence[Sample]],
    rewards: Sequence[Sequence[float | None]],
    epsilon: float = 0.2,
    beta: float = 0.0,
) -> list[Example]:
    """The replies to one prompt compete with each other."""
    credits = [
        Credit(prompt, sample, advantage)
        for prompt, group, outcomes in zip(prompts, groups, rewards, strict=True)
        for sample, advantage in zip(group, group_advantages(outcomes), strict=True)
    ]
    return clipped_examples(learner, credits, epsilon, beta)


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
        examples.append(Example(scored, Clipped(old, one.advantage, epsilon), one.weight, old))
    if not beta:
        return examples
    references = learner.score_reference([example.continuations[0] for example in examples])
    return [
        replace(example, loss=WithKl(example.loss, reference, beta))
        for example, reference in zip(examples, references, strict=True)
    ]
