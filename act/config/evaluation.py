"""What an evaluation measures, and how."""

from typing import Annotated
from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, model_validator

from act.config import Mark
from act.config.settings import (
    CheckSettings,
    DecodingSettings,
    ModelName,
    ModelSettings,
    RepairSettings,
)

Measure = Literal["judgment", "action", "live"]
QUESTIONS = "questions"
"""The `split` of results on general reasoning."""

_ALPHAS = (0.1, 0.5, 1.0, 2.0, 5.0, 10.0)
_LAC_ONLY = ("alpha", "prior", "max_imagined_tokens")


class EvalSettings(ModelSettings, RepairSettings, CheckSettings, DecodingSettings):
    split: Annotated[Literal["dev", "id", "ood"], Mark.SCOPE] = "id"
    measures: Annotated[tuple[Measure, ...], Mark.SCOPE] = Field(("judgment", "action", "live"), min_length=1)
    episodes: Annotated[PositiveInt | None, Mark.SCOPE] = None
    live_episodes: Annotated[PositiveInt | None, Mark.SCOPE] = None
    judge: Annotated[Literal["reasoned", "direct"], Mark.EVALUATED_AS_TRAINED, Mark.FROM_CRITIC] = "direct"
    think: Annotated[bool, Mark.EVALUATED_AS_TRAINED] = False
    questions: Annotated[str | None, Mark.SCOPE] = None
    max_reply_tokens: Annotated[PositiveInt, Mark.EVALUATED_AS_TRAINED, Mark.FROM_CRITIC] = 2048
    max_action_tokens: PositiveInt | None = None
    env: str | None = None
    env_options: dict[str, Any] = Field(default_factory=dict)
    simulators: Annotated[PositiveInt | None, Mark.MAY_CHANGE] = None

    agent: Annotated[Literal["policy", "judged", "lac"], Mark.NAMES_ARM] = "policy"
    critic: Annotated[ModelName | None, Mark.NAMES_ARM] = None
    candidates: Annotated[int, Mark.NAMES_ARM] = Field(5, ge=2, le=32)
    alpha: Annotated[NonNegativeFloat | tuple[NonNegativeFloat, ...] | None, Mark.NAMES_ARM] = None
    dev_episodes: PositiveInt = 32
    prior: Annotated[bool, Mark.NAMES_ARM] = True
    reflection: Annotated[bool, Mark.NAMES_ARM, Mark.FROM_CRITIC] = True
    imagined_steps: Annotated[NonNegativeInt, Mark.NAMES_ARM, Mark.FROM_CRITIC] = 4
    max_imagined_tokens: PositiveInt = 128

    feedback: Annotated[Literal["writer", "none", "self", "retrieved", "gold"], Mark.NAMES_ARM] = "writer"
    rounds: Annotated[NonNegativeInt, Mark.NAMES_ARM] = 1

    @model_validator(mode="after")
    def _takes_effect(self) -> Self:
        needs = [
            (self.agent == "lac", _LAC_ONLY, "--agent lac"),
            (self.agent != "policy", ("critic", "candidates"), "--agent lac or --agent judged"),
            (bool(self.task_model), ("feedback", "rounds"), "a task_model"),
        ]
        for met, names, remedy in needs:
            for name in () if met else names:
                if getattr(self, name) != EvalSettings.model_fields[name].default:
                    raise ValueError(f"{name} has no effect without {remedy}")
        if not self.alphas or not (self.prior or any(self.alphas)):
            raise ValueError("nothing is left to choose by. Give alpha above 0")
        return self

    @property
    def alphas(self) -> tuple[float, ...]:
        """Those to choose among. Without a prior to outweigh, any is as good as another."""
        if self.alpha is None:
            return _ALPHAS if self.agent == "lac" and self.prior else (1.0,)
        return self.alpha if isinstance(self.alpha, tuple) else (self.alpha,)


def place_of(row: Mapping[str, Any]) -> str:
    """What a result was measured on, in a word: its split, or its file of questions."""
    return str(row["env"] if row["split"] == QUESTIONS else row["split"])
