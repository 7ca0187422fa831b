"""What `build_pairs` can be asked for."""

from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from act.config import Settings
from act.records import Split

Kind = Literal["policy", "matched", "admissible"]


class PairSettings(Settings):
    env: str = "scienceworld"
    env_options: dict[str, Any] = Field(default_factory=dict)
    model: str | None = None
    alternatives: list[Kind] = Field(default=["matched"], min_length=1)
    """Left out, it is `policy` where there is a model and `matched` otherwise."""
    episodes: int | None = Field(default=None, ge=1)
    """For each split. None takes every task."""
    train_episodes: int | None = Field(default=None, ge=1)
    alternatives_per_state: int = Field(default=1, ge=1)
    """The paper's K, for each kind."""
    temperature: float = Field(default=1.0, gt=0)
    max_prompt_tokens: int = Field(default=4096, ge=1)
    simulators: int = Field(default=2, ge=1, le=256)
    seed: int = 0

    @model_validator(mode="before")
    @classmethod
    def _default_kind(cls, values: Any) -> Any:
        if isinstance(values, dict) and values.get("alternatives") is None:
            return {**values, "alternatives": ["policy" if values.get("model") else "matched"]}
        return values

    @field_validator("alternatives", mode="before")
    @classmethod
    def _split_commas(cls, kinds: Any) -> Any:
        return [kind.strip() for kind in kinds.split(",")] if isinstance(kinds, str) else kinds

    @field_validator("alternatives")
    @classmethod
    def _once_each(cls, kinds: list[Kind]) -> list[Kind]:
        return list(dict.fromkeys(kinds))

    @model_validator(mode="after")
    def _policy_has_model(self) -> Self:
        if "policy" in self.alternatives and not self.model:
            raise ValueError(
                "'policy' alternatives are sampled from a model. Give one with --model"
            )
        return self

    def episodes_for(self, split: Split) -> int | None:
        return (self.train_episodes if split == "train" else None) or self.episodes
