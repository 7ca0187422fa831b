"""What the stages that learn from their own samples share."""

import math
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from act.methods.method import Workbench
from act.models.tree import Continuation, Tokens
from act.rewards import CORRECT, MALFORMED
from act.sampling.protocol import Sample, Sampling
from act.settings import ModelName, TrainSettings
from act.training.advantages import group_advantages
from act.training.example import Example
from act.training.grpo import Credit, clipped_examples
from act.training.losses import Shaped
from act.training.stage import Update

GROUPS_LOGGED_PER_STEP = 2


class SampledSettings(TrainSettings):
    samples_per_prompt: int = Field(8, ge=2)
    max_reply_tokens: PositiveInt = 2048
    temperature: PositiveFloat = 1.0
    clip_epsilon: float = Field(0.2, gt=0, lt=1)
    kl_beta: NonNegativeFloat = 0.0
    critique: Literal["none", "indicative", "answer", "steps"] = "none"
    teacher: ModelName | None = None
    shaping_gamma: PositiveFloat = 0.1

    @model_validator(mode="after")
    def _teacher_has_work(self) -> Self:
        if self.teacher and self.critique != "steps":
            raise ValueError("a teacher writes the `steps` kind. Add --set critique=steps")
        return self

    @property
    def scoring_temperature(self) -> float:
        return self.temperature

    def sampling(self, draws: random.Random, stop: str | None = None) -> Sampling:
        return Sampling(
            self.max_reply_tokens,
            self.samples_per_prompt,
            self.temperature,
            stop,
            draws.getrandbits(63),
        )

    def _defaults(self, small: bool) -> dict[str, Any]:
        values = {"states_per_episode": 4, "episodes_per_step": 16, "learning_rate": 2e-5}
        if small:
            values |= {"episodes_per_step": 2, "learning_rate": 2e-4, "max_reply_tokens": 128}
        return super()._defaults(small) | values


def prepare(settings: SampledSettings, bench: Workbench) -> None:
    """Call it before any prompt is built, and before any update."""
    bench.prompter.reserve(settings.max_reply_tokens)
    if settings.kl_beta:
        bench.learner.fix_reference()


def sample_metrics(samples: Sequence[Sample]) -> dict[str, float]:
    return {
        "truncated": fmean(sample.truncated for sample in samples),
        "reply_tokens": fmean(len(sample.tokens) for sample in samples),
        "sampled_tokens": sum(len(sample.tokens) for sample in samples),
    }


@dataclass(frozen=True)
class Group:
    """The samples of one prompt. A reward is None where it could not be found.

    `about` says, for the log, where the prompt is from. `refinement` is a reply that was drawn
    after a critique, with its reward.
    """

    prompt: Tokens
    samples: Sequence[Sample]
    rewards: Sequence[float | None]
    about: Mapping[str, Any]
    refinement: tuple[Sample, float] | None = None


def reinforce(
    settings: SampledSettings,
    bench: Workbench,
    groups: Sequence[Group],
    metrics: Mapping[str, float],
    standardise: bool = True,
    by_token: bool = False,
) -> Update:
    """One GRPO update. A refinement weighs as much as its group's samples together."""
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
            loss = Shaped(advantages[-1], settings.shaping_gamma)
            shaped.append(Example(scored, loss, weight(sample) * len(group.samples)))
    examples = clipped_examples(bench.learner, credits, settings.clip_epsilon, settings.kl_beta)
    known = [reward for group in groups for reward in group.rewards if reward is not None]
    measured = {
        "reward": mean(known),
        "dead_groups": fmean(len(set(group.rewards) - {None}) <= 1 for group in groups),
        "correct": mean([reward == CORRECT for reward in known]),
        "malformed": mean([reward == MALFORMED for reward in known]),
        **sample_metrics([credit.sample for credit in credits]),
    }
    # Critiques and refinements add to the sampled tokens.
    measured |= {key: measured.get(key, 0) + value for key, value in metrics.items()}
    logged = [_logged(group, bench) for group in groups[:GROUPS_LOGGED_PER_STEP]]
    return Update(examples + shaped, metrics=measured, samples=logged)


def mean(values: Sequence[float]) -> float:
    """Of no values it is NaN, which is logged as null."""
    return fmean(values) if values else math.nan


def _logged(group: Group, bench: Workbench) -> dict[str, Any]:
    row = {
        **group.about,
        "prompt": bench.prompter.chat.decode(group.prompt),
        "replies": [sample.text for sample in group.samples],
        "rewards": group.rewards,
    }
    if group.refinement:
        row |= {"refinement": group.refinement[0].text, "refinement_reward": group.refinement[1]}
    return row
