"""What an evaluation measures, and how."""

from typing import Any, Literal

from pydantic import Field, PositiveInt

from act.settings import ModelSettings

Measure = Literal["judgment", "action", "live"]


class EvalSettings(ModelSettings):
    split: Literal["dev", "id", "ood"] = "id"
    measures: tuple[Measure, ...] = Field(("judgment", "action", "live"), min_length=1)
    episodes: PositiveInt | None = None
    agent: Literal["policy"] = "policy"
    judge: Literal["reasoned", "direct"] = "direct"
    max_reply_tokens: PositiveInt = 2048
    max_action_tokens: PositiveInt | None = None
    env: str | None = None
    env_options: dict[str, Any] = Field(default_factory=dict)
    simulators: PositiveInt = 8
