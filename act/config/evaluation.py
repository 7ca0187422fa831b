"""What an evaluation measures, and how."""

from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, model_validator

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
    split: Literal["dev", "id", "ood"] = "id"
    measures: tuple[Measure, ...] = Field(("judgment", "action", "live"), min_length=1)
    episodes: PositiveInt | None = None
    live_episodes: PositiveInt | None = None
    judge: Literal["reasoned", "direct"] = "direct"
    think: bool = False
    questions: str | None = None
    max_reply_tokens: PositiveInt = 2048
    max_action_tokens: PositiveInt | None = None
    env: str | None = None
    env_options: dict[str, Any] = Field(default_factory=dict)
    simulators: PositiveInt | None = None

    agent: Literal["policy", "judged", "lac"] = "policy"
    critic: ModelName | None = None
    candidates: int = Field(5, ge=2, le=32)
    alpha: NonNegativeFloat | tuple[NonNegativeFloat, ...] | None = None
    dev_episodes: PositiveInt = 32
    prior: bool = True
    reflection: bool = True
    imagined_steps: NonNegativeInt = 4
    max_imagined_tokens: PositiveInt = 128

    feedback: Literal["writer", "none", "self", "retrieved", "gold"] = "writer"
    rounds: NonNegativeInt = 1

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
