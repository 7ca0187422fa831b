"""What the stages that learn from their own samples share."""

import math
import random
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Annotated, Any, Literal, Self

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from act.config import Mark
from act.config.settings import ModelName, TrainSettings
from act.inference.protocol import Sample, SamplingParams
from act.models.checkpoint import is_mixture
from act.rewards.actions import CORRECT, MALFORMED
from act.runtime.console import notice
from act.training.grpo import Group, grpo_examples
from act.training.method import TrainContext
from act.training.stage import Update

GROUPS_LOGGED_PER_STEP = 2


class SampledSettings(TrainSettings):
    samples_per_prompt: int = Field(8, ge=2, le=4096)
    """The size of a GRPO group. TRL calls it `num_generations`."""
    max_reply_tokens: PositiveInt = 2048
    """The longest reply that is sampled. TRL calls it `max_completion_length`."""
    temperature: PositiveFloat = 1.0
    """The temperature of both sampling and scoring."""
    clip_epsilon: float = Field(0.2, gt=0, lt=1)
    """The probability ratio is clipped to within this distance of 1."""
    kl_beta: NonNegativeFloat = 0.0
    """The weight of the KL penalty. Above 0, it costs a reference copy and one more pass."""
    critique: Literal["none", "indicative", "answer", "steps"] = "none"
    """What a group in which every reply failed is told before it tries again."""
    teacher: ModelName | None = None
    """The model, run or endpoint that writes `steps` critiques, or a judge's rationales. Unset, it
    is the policy."""
    shaping_gamma: PositiveFloat = 0.1
    """The token probability at which a refinement's gradient is largest."""
    reward: Annotated[str | None, Mark.ADDED] = None
    """Your own reward, as `package.module:function`."""

    @model_validator(mode="after")
    def _teacher_has_work(self) -> Self:
        explains = getattr(self, "rationales", None) == "teacher"
        if self.teacher and self.critique != "steps" and not explains:
            raise ValueError("a teacher writes the `steps` kind. Add --set critique=steps")
        return self

    @property
    def scoring_temperature(self) -> float:
        return self.temperature

    def sampling(self, draws: random.Random, stop: str | None = None) -> SamplingParams:
        return SamplingParams(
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


def prepare(settings: SampledSettings, context: TrainContext) -> TrainContext:
    """The context to sample in. Call it before any update."""
    if settings.kl_beta:
        context.learner.fix_reference()
    model = context.learner.model
    if model.dtype == torch.bfloat16 and is_mixture(model.decoder):
        notice(
            "In bfloat16, rounding can send a token to other experts in training than in sampling. "
            "If sampler_gap passes 0.05, train with --set dtype=fp32."
        )
    return context.reserving(settings.max_reply_tokens)


def sample_metrics(samples: Sequence[Sample]) -> dict[str, float]:
    return {
        "truncated": fmean(sample.truncated for sample in samples),
        "reply_tokens": fmean(len(sample.tokens) for sample in samples),
        "sampled_tokens": sum(len(sample.tokens) for sample in samples),
    }


def grpo_update(
    settings: SampledSettings,
    context: TrainContext,
    groups: Sequence[Group],
    metrics: Mapping[str, float],
    standardise: bool = True,
    by_token: bool = False,
) -> Update:
    epsilon, beta, gamma = settings.clip_epsilon, settings.kl_beta, settings.shaping_gamma
    examples = grpo_examples(context.learner, groups, epsilon, beta, standardise, by_token, gamma)
    known = [r for group in groups for r in group.built_in or group.rewards if r is not None]
    measured = {
        "reward": mean([r for group in groups for r in group.rewards if r is not None]),
        "dead_groups": fmean(len(set(group.rewards) - {None}) <= 1 for group in groups),
        "correct": mean([reward == CORRECT for reward in known]),
        "malformed": mean([reward == MALFORMED for reward in known]),
        **sample_metrics([sample for group in groups for sample in group.samples]),
    }
    if settings.reward:
        measured["unrewarded"] = sum(list(group.rewards).count(None) for group in groups)
    # Critiques and refinements add to the sampled tokens.
    measured |= {key: measured.get(key, 0) + value for key, value in metrics.items()}
    logged = [_logged(group, context) for group in groups[:GROUPS_LOGGED_PER_STEP]]
    return Update(examples, metrics=measured, samples=logged)


def mean(values: Sequence[float]) -> float:
    """Of no values it is NaN, which is logged as null."""
    return fmean(values) if values else math.nan


def _logged(group: Group, context: TrainContext) -> dict[str, Any]:
    row = {
        **group.about,
        "prompt": context.renderer.chat.spell(group.prompt),
        "replies": [sample.text for sample in group.samples],
        "rewards": group.rewards,
    }
    if group.refinement:
        row |= {"refinement": group.refinement[0].text, "refinement_reward": group.refinement[1]}
    return row
