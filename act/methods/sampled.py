"""What the stages that learn from their own samples share."""

import random
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from act.methods.method import Workbench
from act.models.tree import Tokens
from act.rewards import CORRECT, MALFORMED
from act.sampling.protocol import Sample, Sampling
from act.settings import TrainSettings
from act.training.grpo import grpo_examples
from act.training.stage import Update

GROUPS_LOGGED_PER_STEP = 2


class SampledSettings(TrainSettings):
    samples_per_prompt: int = Field(8, ge=2)
    max_reply_tokens: PositiveInt = 2048
    temperature: PositiveFloat = 1.0
    clip_epsilon: float = Field(0.2, gt=0, lt=1)
    kl_beta: NonNegativeFloat = 0.0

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


def reinforce(
    settings: SampledSettings,
    bench: Workbench,
    prompts: Sequence[Tokens],
    groups: Sequence[Sequence[Sample]],
    rewards: Sequence[Sequence[float]],
    about: Sequence[Mapping[str, Any]],
) -> Update:
    """One GRPO update from `action_reward`s. `about` says, for the log, where each prompt is."""
    epsilon, beta = settings.clip_epsilon, settings.kl_beta
    examples = grpo_examples(bench.learner, prompts, groups, rewards, epsilon, beta)
    flat = [reward for group in rewards for reward in group]
    metrics = {
        "reward": fmean(flat),
        "dead_groups": fmean(len(set(group)) == 1 for group in rewards),
        "correct": fmean(reward == CORRECT for reward in flat),
        "malformed": fmean(reward == MALFORMED for reward in flat),
        **sample_metrics([sample for group in groups for sample in group]),
    }
    logged = [
        {
            **about[i],
            "prompt": bench.prompter.chat.decode(prompts[i]),
            "replies": [sample.text for sample in groups[i]],
            "rewards": rewards[i],
        }
        for i in range(min(len(prompts), GROUPS_LOGGED_PER_STEP))
    ]
    return Update(examples, metrics=metrics, samples=logged)
