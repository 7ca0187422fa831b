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

from act.config import Mark, Settings, split_commas

Seed = Annotated[int, Field(ge=0, lt=2**32)]
ModelName = Annotated[
    str,
    Field(min_length=1),
    AfterValidator(lambda name: str(Path(name).resolve()) if Path(name).is_dir() else name),
]
"""A model, run or endpoint. A folder is stored so that it is found from any other."""
Simulators = Annotated[PositiveInt, Mark.MAY_CHANGE]

_SMALL_MODEL_WEIGHTS = 10**9
_TOKENS_BESIDE_A_PROMPT = {"cpu": 1024, "cuda": 4096}


class PromptSettings(Settings):
    """How states are shown. A run passes these on to its evaluations and its successors."""

    max_prompt_tokens: Annotated[PositiveInt, Mark.INHERITED] = 4096
    show_admissible: Annotated[bool, Mark.INHERITED] = True
    repeat_observations: Annotated[bool, Mark.INHERITED, Mark.ADDED] = True


class DecodingSettings(Settings):
    """Which actions an agent may take when it is measured."""

    decoding: Annotated[Literal["free", "valid"], Mark.NAMES_ARM, Mark.ADDED] = "free"
    avoid_repeats: Annotated[bool, Mark.NAMES_ARM, Mark.ADDED] = False
    avoid_loops: Annotated[bool, Mark.NAMES_ARM, Mark.ADDED] = False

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
        if not self.eval_every:
            self.require_defaults(ValidationSettings.model_fields, "on training without eval_every")
        return self


class CheckSettings(Settings):
    checker_seconds: Annotated[PositiveFloat, Mark.MAY_CHANGE] = 10


class RequestSettings(Settings):
    """How a server is asked."""

    concurrent_requests: Annotated[int, Mark.MAY_CHANGE] = Field(16, ge=1, le=1000)
    request_timeout_seconds: Annotated[PositiveFloat, Mark.MAY_CHANGE] = 600
    request_retries: Annotated[NonNegativeInt, Mark.MAY_CHANGE] = 4


class ModelSettings(PromptSettings, RequestSettings):
    seed: Seed = 0
    device: Annotated[Literal["auto", "cpu", "cuda"], Mark.MAY_CHANGE] = "auto"
    dtype: Literal["auto", "bf16", "fp32"] = "auto"
    load_in_4bit: Annotated[bool, Mark.INHERITED] = False
    tokens_per_microbatch: Annotated[PositiveInt | None, Mark.MAY_CHANGE] = None
    samples_per_batch: Annotated[PositiveInt, Mark.MAY_CHANGE] = 64

    def definition(self, names: Collection[str] | None = None) -> dict[str, Any]:
        """What decides a result, as the key of a journal or cache. By default, all that does."""
        fields = type(self).model_fields
        unchanged = {k for k in self.marked(Mark.ADDED) if getattr(self, k) == fields[k].default}
        left_out = self.marked(Mark.MAY_CHANGE) | unchanged
        return self.model_dump(include=set(names or fields) - left_out)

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
    lora_rank: Annotated[NonNegativeInt, Mark.INHERITED, Mark.ADAPTER] = 16
    lora_alpha: Annotated[PositiveFloat, Mark.INHERITED, Mark.ADAPTER] = 32
    lora_targets: Annotated[tuple[str, ...] | str, Mark.INHERITED, Mark.ADAPTER] = "all-linear"
    lora_depth: Annotated[float, Mark.INHERITED, Mark.ADAPTER] = Field(1.0, gt=0, le=1)
    checkpoint_activations: Annotated[bool, Mark.MAY_CHANGE] = False
    checkpoint_every: Annotated[NonNegativeInt, Mark.MAY_CHANGE] = 50
    keep_checkpoints: Annotated[PositiveInt, Mark.MAY_CHANGE] = 2
    server: Annotated[str | None, Mark.MAY_CHANGE] = None
    track: Annotated[tuple[Literal["tensorboard", "wandb"], ...], Mark.MAY_CHANGE] = ()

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
