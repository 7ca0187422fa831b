"""What an evaluation measures, and how."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from act.config import Mark
from act.config.settings import (
    CheckSettings,
    DecodingSettings,
    ModelName,
    ModelSettings,
)

Measure = Literal["judgment", "action", "live"]
QUESTIONS = "questions"
"""The `split` of results on general reasoning."""


class EvalSettings(ModelSettings, CheckSettings, DecodingSettings):
    """What every evaluation takes. `act.methods.eval_settings` adds the methods' own settings."""

    split: Annotated[Literal["dev", "id", "ood"], Mark.SCOPE] = "id"
    measures: Annotated[tuple[Measure, ...], Mark.SCOPE] = Field(
        ("judgment", "action", "live"), min_length=1
    )
    episodes: Annotated[PositiveInt | None, Mark.SCOPE] = None
    live_episodes: Annotated[PositiveInt | None, Mark.SCOPE] = None
    judge: Annotated[Literal["reasoned", "direct"], Mark.EVALUATED_AS_TRAINED, Mark.FROM_CRITIC] = (
        "direct"
    )
    think: Annotated[bool, Mark.EVALUATED_AS_TRAINED] = False
    questions: Annotated[str | None, Mark.SCOPE] = None
    max_reply_tokens: Annotated[PositiveInt, Mark.EVALUATED_AS_TRAINED, Mark.FROM_CRITIC] = 2048
    max_action_tokens: PositiveInt | None = None
    env: str | None = None
    env_options: dict[str, Any] = Field(default_factory=dict)
    simulators: Annotated[PositiveInt | None, Mark.MAY_CHANGE] = None

    agent: Annotated[str, Mark.NAMES_ARM] = "policy"
    critic: Annotated[ModelName | None, Mark.NAMES_ARM] = None
    candidates: Annotated[int, Mark.NAMES_ARM] = Field(5, ge=2, le=32)

    @model_validator(mode="after")
    def _a_critic_is_asked(self) -> Self:
        if self.agent == "policy":
            self.require_defaults(("critic", "candidates"), "without an --agent that reranks")
        return self

    @property
    def measured_by(self) -> str | None:
        """The stage whose own `evaluation.py` measures questions under these settings."""
        return None

    @property
    def variant(self) -> str | None:
        """A word that tells these results from those of the run acting alone."""
        return None if self.agent == "policy" else self.agent


def place_of(row: Mapping[str, Any]) -> str:
    """What a result was measured on, in a word: its split, or its file of questions."""
    return str(row["env"] if row["split"] == QUESTIONS else row["split"])
