"""NLAC's settings."""

from typing import Any, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from act.config.settings import CheckSettings, ModelName, Simulators, TrainSettings
from act.inference.protocol import SamplingParams


class NlacSettings(TrainSettings, CheckSettings):
    teacher: ModelName | None = None
    think: bool = False
    templates: bool = False
    observation_chars: NonNegativeInt = 80
    replays_per_step: PositiveInt = 16
    replay_capacity: PositiveInt = 20_000
    priority_exponent: NonNegativeFloat = 0.6
    target_rate: float = Field(0.005, gt=0, le=1)
    critic_only_steps: NonNegativeInt = 0
    refinement_rounds: PositiveInt = 1
    refinements: PositiveInt = 1
    check_refinements: bool = False
    temperature: PositiveFloat = 1.0
    max_reply_tokens: PositiveInt = 512
    dev_every: PositiveInt = 50
    dev_episodes: PositiveInt = 32
    simulators: Simulators = 8

    @model_validator(mode="after")
    def _does_not_think(self) -> Self:
        """`think` is stored only so that evaluations inherit it."""
        if self.think:
            raise ValueError("nlac imitates a refinement without its thought. Remove think")
        return self

    @property
    def greedy(self) -> SamplingParams:
        return SamplingParams(self.max_reply_tokens, temperature=0)

    def drawing(self, seed: int) -> SamplingParams:
        return SamplingParams(self.max_reply_tokens, temperature=self.temperature, seed=seed)

    def _defaults(self, small: bool) -> dict[str, Any]:
        values: dict[str, Any] = {"states_per_episode": 4, "learning_rate": 1e-5}
        if small:
            values |= {"learning_rate": 3e-4, "replays_per_step": 4, "target_rate": 0.2}
            values |= {"max_reply_tokens": 128, "dev_every": 10}
        if small and not self.teacher:
            values |= {"templates": True, "check_refinements": True, "refinements": 3}
        return super()._defaults(small) | values
