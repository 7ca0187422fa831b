"""Settings shared by training and evaluation."""

from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from act.config import Settings, split_commas

Seed = Annotated[int, Field(ge=0, lt=2**32)]
ModelName = Annotated[
    str,
    Field(min_length=1),
    AfterValidator(lambda name: str(Path(name).resolve()) if Path(name).is_dir() else name),
]
"""A model, run or endpoint. A folder is stored so that it is found from any other."""

_ADDED = ("repeat_observations", "decoding", "avoid_repeats", "avoid_loops")
_SMALL_MODEL_WEIGHTS = 10**9
_TOKENS_BESIDE_A_PROMPT = {"cpu": 1024, "cuda": 4096}


class PromptSettings(Settings):
    """How states are shown. A run passes these on to its evaluations and its successors."""

    max_prompt_tokens: PositiveInt = 4096
    show_admissible: bool = True
    repeat_observations: bool = True


class DecodingSettings(Settings):
    """Which actions an agent may take when it is measured."""

    decoding: Literal["free", "valid"] = "free"
    avoid_repeats: bool = False
    avoid_loops: bool = False

    @model_validator(mode="after")
    def _acts_at_once(self) -> Self:
        constrained = self.decoding == "valid" or self.avoid_repeats or self.avoid_loops
        if getattr(self, "think", False) and constrained:
            raise ValueError(
                "an agent that thinks first decodes freely. Set decoding=free, "
                "avoid_repeats=false and avoid_loops=false, or think=false"
            )
        return self


class ValidationSettings(DecodingSettings):
    """How a stage that trains an agent is measured on `dev` along the way."""

    eval_every: NonNegativeInt = 0
    eval_episodes: PositiveInt = 64
    eval_metric: Literal["success", "score", "action_accuracy"] | None = None
    keep_best: bool = False

    @model_validator(mode="after")
    def _is_measured(self) -> Self:
        for name, field in ValidationSettings.model_fields.items():
            if not self.eval_every and getattr(self, name) != field.default:
                raise ValueError(f"{name} has no effect on training without eval_every")
        return self


class CheckSettings(Settings):
    checker_seconds: PositiveFloat = 10


class RepairSettings(Settings):
    """How a frozen task model answers and revises. A run passes these on to its evaluations."""

    task_model: ModelName | None = None
    first_answers: Literal["model", "given"] = "model"
    shots: NonNegativeInt = 6
    max_answer_tokens: PositiveInt = 256
    max_critique_tokens: PositiveInt = 64


class RequestSettings(Settings):
    """How a server is asked."""

    concurrent_requests: int = Field(16, ge=1, le=1000)
    request_timeout_seconds: PositiveFloat = 600
    request_retries: NonNegativeInt = 4


FREE_TO_CHANGE = {
    *RequestSettings.model_fields,
    "checker_seconds",
    "checkpoint_activations",
    "checkpoint_every",
    "device",
    "keep_checkpoints",
    "max_requests",
    "samples_per_batch",
    "server",
    "simulators",
    "tokens_per_microbatch",
    "track",
}
"""These say how work is done, and not what it is. They may change when it is taken up again."""


class ModelSettings(PromptSettings, RequestSettings):
    seed: Seed = 0
    device: Literal["auto", "cpu", "cuda"] = "auto"
    dtype: Literal["auto", "bf16", "fp32"] = "auto"
    load_in_4bit: bool = False
    tokens_per_microbatch: PositiveInt | None = None
    samples_per_batch: PositiveInt = 64

    def definition(self, names: Collection[str] | None = None) -> dict[str, Any]:
        """What decides a result, as the key of a journal or cache. By default, every such setting.

        Settings that the first release lacked count only once changed, so that its files are found.
        """
        fields = type(self).model_fields
        unchanged = {k for k in _ADDED if k in fields and getattr(self, k) == fields[k].default}
        return self.model_dump(include=set(names or fields) - FREE_TO_CHANGE - unchanged)

    def microbatch(self, device_type: str) -> int:
        """By default, the longest prompt with room for the replies that share it."""
        spare = _TOKENS_BESIDE_A_PROMPT[device_type]
        return self.tokens_per_microbatch or self.max_prompt_tokens + spare


class TrainSettings(ModelSettings):
    """What every stage takes. The defaults here suit a model of several billion weights."""

    epochs: PositiveInt = 3
    steps: PositiveInt | None = None
    episodes_per_step: PositiveInt = 8
    states_per_episode: PositiveInt = 16
    learning_rate: PositiveFloat = 1e-4
    warmup_steps: NonNegativeInt = 5
    weight_decay: NonNegativeFloat = 0.0
    max_gradient_norm: PositiveFloat = 1.0
    lora_rank: NonNegativeInt = 16
    lora_alpha: PositiveFloat = 32
    lora_targets: tuple[str, ...] | str = "all-linear"
    lora_depth: float = Field(1.0, gt=0, le=1)
    checkpoint_activations: bool = False
    checkpoint_every: NonNegativeInt = 50
    keep_checkpoints: PositiveInt = 2
    server: str | None = None
    track: tuple[Literal["tensorboard", "wandb"], ...] = ()

    _split_commas = field_validator("track", mode="before")(split_commas)

    @model_validator(mode="after")
    def _needs_an_adapter(self) -> Self:
        for name in ("server", "load_in_4bit"):
            if getattr(self, name) and not self.lora_rank:
                raise ValueError(f"{name} needs an adapter. Remove it, or raise lora_rank above 0")
        return self

    @model_validator(mode="after")
    def _plain_address(self) -> Self:
        url = urlsplit(self.server or "http://unused")
        secret = url.query or "@" in url.netloc
        if url.scheme not in ("http", "https") or not url.hostname or secret:
            raise ValueError(
                "server must be like http://localhost:8000, with any key in VLLM_API_KEY instead"
            )
        return self

    @property
    def scoring_temperature(self) -> float:
        return 1.0

    def suited(self, weights: int) -> Self:
        """These settings, with those that the user left alone fitted to the model's size."""
        values = self._defaults(small=weights < _SMALL_MODEL_WEIGHTS)
        if self.lora_rank == 0:
            rates = (key for key in type(self).model_fields if key.endswith("learning_rate"))
            values |= {key: values.get(key, getattr(self, key)) / 10 for key in rates}
        unset = {key: value for key, value in values.items() if key not in self.model_fields_set}
        return self.model_copy(update=unset)

    def _defaults(self, small: bool) -> dict[str, Any]:
        return {"epochs": 1, "episodes_per_step": 2, "learning_rate": 5e-4} if small else {}
