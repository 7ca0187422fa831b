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
    """The model, run or endpoint that writes targets, critiques and refinements. Unset, it is the
    model being trained."""
    think: bool = False
    """It must be false: NLAC imitates a refinement without its thought."""
    templates: bool = False
    """Fills targets and critiques into fixed forms. A teacher turns the default off."""
    observation_chars: NonNegativeInt = 80
    """How much of the next observation a templated target quotes."""
    replays_per_step: PositiveInt = Field(16, le=100_000)
    """How many windows are drawn from the replay buffer in each update."""
    replay_capacity: PositiveInt = 20_000
    """How many transitions the replay buffer holds. The oldest episodes leave first."""
    priority_exponent: NonNegativeFloat = 0.6
    """A transition is drawn in proportion to its last loss to this power."""
    target_rate: float = Field(0.005, gt=0, le=1)
    """The share by which the target network moves towards the model after a step."""
    critic_only_steps: NonNegativeInt = 0
    """Steps before the first refinement. In them, the policy imitates its starting weights."""
    refinement_rounds: PositiveInt = Field(1, le=1000)
    """How often an action is critiqued and refined: the paper's m."""
    refinements: PositiveInt = Field(1, le=1000)
    """How many refinements are drawn in a round. With a teacher the default is 1."""
    check_refinements: bool = False
    """Keeps a refinement only if its predicted score is higher, or as high and sooner. A teacher
    turns the default off."""
    temperature: PositiveFloat = 1.0
    """The sampling temperature."""
    max_reply_tokens: PositiveInt = 512
    """The longest reply, in any of the model's roles."""
    dev_every: PositiveInt = 50
    """How many steps lie between measurements on `dev`."""
    dev_episodes: PositiveInt = 32
    """How many `dev` episodes a measurement plays."""
    simulators: Simulators = 8
    """How many episodes are played side by side."""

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
