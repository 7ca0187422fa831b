"""What an evaluation measures, and how."""

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import Field, PositiveInt

from act.settings import ModelSettings

Measure = Literal["judgment", "action", "live"]
QUESTIONS = "questions"
"""The `split` of results on general reasoning."""


class EvalSettings(ModelSettings):
    split: Literal["dev", "id", "ood"] = "id"
    measures: tuple[Measure, ...] = Field(("judgment", "action", "live"), min_length=1)
    episodes: PositiveInt | None = None
    live_episodes: PositiveInt | None = None
    agent: Literal["policy"] = "policy"
    judge: Literal["reasoned", "direct"] = "direct"
    think: bool = False
    questions: str | None = None
    max_reply_tokens: PositiveInt = 2048
    max_action_tokens: PositiveInt | None = None
    env: str | None = None
    env_options: dict[str, Any] = Field(default_factory=dict)
    simulators: PositiveInt = 8


def place_of(row: Mapping[str, Any]) -> str:
    """What a result was measured on, in a word: its split, or its file of questions."""
    return str(row["env"] if row["split"] == QUESTIONS else row["split"])
