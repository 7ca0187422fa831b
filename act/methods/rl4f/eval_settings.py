"""How the frozen task model answers and revises, in training and in `act eval`."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from act.config import Mark, Settings
from act.config.evaluation import EvalSettings
from act.config.settings import ModelName


class RepairSettings(Settings):
    """How a frozen task model answers and revises. A run passes these on to its evaluations."""

    task_model: Annotated[ModelName | None, Mark.EVALUATED_AS_TRAINED] = None
    """The frozen model, run or endpoint whose answers are critiqued. It decodes greedily."""
    first_answers: Annotated[Literal["model", "given"], Mark.EVALUATED_AS_TRAINED] = "model"
    """The first answer comes from the task `model`, or is the `attempt` `given` in the data."""
    shots: Annotated[NonNegativeInt, Mark.EVALUATED_AS_TRAINED] = 6
    """How many examples from `train` the task model's prompts hold."""
    max_answer_tokens: Annotated[PositiveInt, Mark.EVALUATED_AS_TRAINED] = 256
    """The task model's longest answer."""
    max_critique_tokens: Annotated[PositiveInt, Mark.EVALUATED_AS_TRAINED] = 64
    """The longest critique."""


class Rl4fEvalSettings(EvalSettings, RepairSettings):
    feedback: Annotated[Literal["writer", "none", "self", "retrieved", "gold"], Mark.NAMES_ARM] = (
        "writer"
    )
    """Where the critique comes from. `writer` is the model being evaluated."""
    rounds: Annotated[NonNegativeInt, Mark.NAMES_ARM] = Field(1, le=1000)
    """How often an answer is critiqued and revised."""

    @model_validator(mode="after")
    def _rl4f_reads_them(self) -> Self:
        if not self.task_model:
            self.require_defaults(("feedback", "rounds"), "without a task_model")
        return self

    @property
    def measured_by(self) -> str | None:
        return "rl4f" if self.task_model else super().measured_by

    @property
    def variant(self) -> str | None:
        return super().variant if self.feedback == "writer" else self.feedback


SETTINGS = Rl4fEvalSettings
