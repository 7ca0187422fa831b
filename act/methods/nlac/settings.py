"""NLAC's settings."""

from typing import Any, ClassVar

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from act.config.settings import CheckSettings, KeepBestSettings, ModelName
from act.inference.protocol import SamplingParams
from act.training.preconditions import PreconditionSettings
from act.training.settings import SimulatorSettings, TrainSettings

TARGET = "target"
"""The name of the slowly updated copy of the weights."""

Value = tuple[float, int]
"""A predicted score from 0 to 1, and minus the number of steps to it. Higher is better."""


class NlacSettings(
    TrainSettings, CheckSettings, KeepBestSettings, SimulatorSettings, PreconditionSettings
):
    # A refinement is imitated without its thought, so the policy must be evaluated without one.
    constants: ClassVar[dict[str, Any]] = {"think": False}

    teacher: ModelName | None = None
    """The model, run or endpoint that writes targets, critiques and refinements. Unset, it is the
    model being trained."""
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
    critic_only_steps: NonNegativeInt | None = None
    """The steps of the warm start, in which the policy only imitates its starting weights. Unset,
    it is a third of all steps with `templates`, and otherwise 0."""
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
    eval_every: PositiveInt = 50
    """How many steps lie between measurements on `dev`."""
    eval_episodes: PositiveInt = 32
    keep_best: bool = True

    @property
    def greedy(self) -> SamplingParams:
        return SamplingParams(self.max_reply_tokens, temperature=0)

    def drawing(self, seed: int) -> SamplingParams:
        return SamplingParams(self.max_reply_tokens, temperature=self.temperature, seed=seed)

    def sized_rows(self) -> tuple[str, ...]:
        return ("nlac",) if self.teacher else ("nlac", "no teacher")
