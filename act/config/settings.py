"""Settings shared by training and evaluation."""

from inspect import get_annotations
from itertools import takewhile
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
    model_validator,
)

from act.config import Mark, Settings

Seed = Annotated[int, Field(ge=0, lt=2**32)]
ModelName = Annotated[
    str,
    Field(min_length=1),
    AfterValidator(lambda name: str(Path(name).resolve()) if Path(name).is_dir() else name),
]
"""A model, run or endpoint. A folder is stored so that it is found from any other."""
Simulators = Annotated[PositiveInt, Field(le=1024), Mark.MAY_CHANGE]

_SMALL_MODEL_PARAMETERS = 10**9
_TOKENS_BESIDE_A_PROMPT = {"cpu": 1024, "cuda": 4096}


class PromptSettings(Settings):
    """How states are shown. A run passes these on to its evaluations and its successors."""

    max_prompt_tokens: Annotated[PositiveInt, Mark.INHERITED] = 4096
    """A longer prompt loses its oldest steps. Unless you set it, it rises as far as the data's
    longest step needs. The model's context may lower it."""
    show_admissible: Annotated[bool, Mark.INHERITED] = True
    """Lists the valid actions in the prompt, where the environment gives them."""
    repeat_observations: Annotated[bool, Mark.INHERITED] = True
    """If false, an observation that equals the one before it is shown as a short note."""
    text_beside_calls: Annotated[bool, Mark.INHERITED] = False
    """Shows what a log's agent said beside a tool call, and has imitation learn it."""


class DecodingSettings(Settings):
    """Which actions an agent may take when it is measured."""

    decoding: Annotated[Literal["free", "valid"], Mark.NAMES_ARM] = "free"
    """`free` is greedy decoding. `valid` chooses among the environment's valid actions."""
    avoid_repeats: Annotated[bool, Mark.NAMES_ARM] = False
    """Bars an action that the agent has already taken in the same state."""
    avoid_loops: Annotated[bool, Mark.NAMES_ARM] = False
    """When the agent comes back to a state, bars every action taken since it was first there."""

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
    """How many steps lie between measurements on `dev`. With 0 there are none."""
    eval_episodes: PositiveInt = 64
    """The most `dev` episodes in one measurement."""
    eval_metric: Literal["success", "score", "action_accuracy"] | None = None
    """Unset, it is `success` with a simulator, and `action_accuracy` without one."""
    keep_best: bool = False
    """Ends with the weights that did best on `dev`. A tie goes to the later ones."""

    @model_validator(mode="after")
    def _is_measured(self) -> Self:
        if not self.eval_every:
            self.require_defaults(ValidationSettings.model_fields, "on training without eval_every")
        return self


class JointSettings(Settings):
    judge_weight: NonNegativeFloat = 0.0
    """Above 0, each update also trains the direct judge on the pairs of its states. At 1, a pair
    counts as much as an action."""


class CheckSettings(Settings):
    checker_seconds: Annotated[PositiveFloat, Mark.MAY_CHANGE] = 10
    """How long the checker may take over one reply."""


class RequestSettings(Settings):
    """How a server is asked."""

    concurrent_requests: Annotated[int, Mark.MAY_CHANGE] = Field(16, ge=1, le=1000)
    """The most requests that a server is sent at once."""
    request_timeout_seconds: Annotated[PositiveFloat, Mark.MAY_CHANGE] = 600
    """How long one try of a request may take."""
    request_retries: Annotated[NonNegativeInt, Mark.MAY_CHANGE] = Field(4, le=100)
    """How often a request is repeated after a timeout, a rate limit or a bad answer."""


class ModelSettings(PromptSettings, RequestSettings):
    seed: Seed = 0
    """The seed of every random choice."""
    device: Annotated[Literal["auto", "cpu", "cuda"], Mark.MAY_CHANGE] = "auto"
    """`auto` is `cuda` where there is a GPU."""
    dtype: Literal["auto", "bf16", "fp32"] = "auto"
    """`auto` is `bf16` where the hardware has it. Trained weights always stay in float32."""
    load_in_4bit: Annotated[bool, Mark.INHERITED] = False
    """Holds the base model's weights in 4 bits, as in QLoRA."""
    tokens_per_microbatch: Annotated[PositiveInt | None, Mark.MAY_CHANGE] = None
    """The most distinct tokens in one forward pass. Unset, it is `max_prompt_tokens` plus 1,024 on
    a CPU, or plus 4,096 on a GPU, where passes shrink to fit the free memory. One example is never
    split."""
    samples_per_batch: Annotated[PositiveInt, Mark.MAY_CHANGE] = 64
    """The most replies that are decoded together, unless one prompt has more. On a GPU, batches
    shrink to fit the free memory."""

    def microbatch(self, device_type: str) -> int:
        """Returns the tokens of a micro-batch: by default, the longest prompt and some replies."""
        spare = _TOKENS_BESIDE_A_PROMPT[device_type]
        return self.tokens_per_microbatch or self.max_prompt_tokens + spare


class ServerSettings(Settings):
    server: Annotated[str | None, Mark.MAY_CHANGE] = None
    """The address of a vLLM server that does the sampling."""

    @model_validator(mode="after")
    def _plain_address(self) -> Self:
        url = urlsplit(self.server or "http://unused")
        secret = url.query or "@" in url.netloc
        if url.scheme not in ("http", "https") or not url.hostname or secret:
            raise ValueError(
                "server must be like http://localhost:8000, with any key in VLLM_API_KEY instead"
            )
        return self


class TrainSettings(ModelSettings, ServerSettings):
    """What every stage takes. The defaults here suit a model of several billion parameters."""

    epochs: PositiveInt = Field(3, le=100_000)
    """How many passes are made over the `train` split."""
    steps: PositiveInt | None = Field(None, le=10**8)
    """Trains for this many steps, in place of `epochs`."""
    episodes_per_step: PositiveInt = 8
    """The batch size, in windows of `states_per_episode` steps, in tasks or in questions."""
    states_per_episode: PositiveInt = 16
    """The most consecutive steps of one episode in a window. They share their tokens."""
    learning_rate: PositiveFloat = 1e-4
    """AdamW's peak rate, before a cosine decay. Defaults are a tenth with `lora_rank=0`."""
    warmup_steps: NonNegativeInt = 5
    """The rate rises over this many steps, and over a quarter of the run at most."""
    weight_decay: NonNegativeFloat = 0.0
    """AdamW's weight decay."""
    max_gradient_norm: PositiveFloat = 1.0
    """The gradient is clipped to this norm. TRL calls it `max_grad_norm`."""
    lora_rank: Annotated[NonNegativeInt, Mark.INHERITED, Mark.ADAPTER] = Field(16, le=4096)
    """LoRA's rank. With 0, any adapter is merged and every parameter is trained."""
    lora_alpha: Annotated[PositiveFloat, Mark.INHERITED, Mark.ADAPTER] = 32
    """LoRA's scaling numerator."""
    lora_targets: Annotated[tuple[str, ...] | str, Mark.INHERITED, Mark.ADAPTER] = "all-linear"
    """A list of module names, or a regular expression: PEFT's `target_modules`."""
    lora_depth: Annotated[float, Mark.INHERITED, Mark.ADAPTER] = Field(1.0, gt=0, le=1)
    """The share of layers, from the top, that get an adapter. Backward stops below them."""
    text_only: bool | None = None
    """Trains only a multimodal model's text model, and keeps `all-linear` off a mixture's experts
    and router. Unset, it is true, except in a resumed run that began without it."""
    add_tool_template: bool | None = None
    """Teaches a model whose chat template has no tools to call them in the Hermes form, which
    servers can parse. If false, its calls are text in `<action>` tags. Unset, it is true where the
    data has tools, unless the run goes on from one that learnt tags."""
    checkpoint_activations: Annotated[bool, Mark.MAY_CHANGE] = False
    """Gradient checkpointing: recomputes every layer in backward, to save memory. If false, only as
    many are recomputed as a GPU's free memory requires."""
    torch_compile: Annotated[bool, Mark.MAY_CHANGE] = False
    """Compiles the layers' norms and MLPs for training. That takes about half a minute, and on a
    CPU it needs a C++ compiler. Results change by rounding."""
    checkpoint_every: Annotated[NonNegativeInt, Mark.MAY_CHANGE] = 50
    """How many steps lie between checkpoints. With 0 there are none."""
    keep_checkpoints: Annotated[PositiveInt, Mark.MAY_CHANGE] = 2
    """How many checkpoints are kept. With 1, a damaged one has none to fall back on."""
    track: Annotated[tuple[Literal["tensorboard", "wandb"], ...], Mark.MAY_CHANGE] = ()
    """Where the metrics are copied to: `tensorboard`, `wandb` or both."""

    @model_validator(mode="after")
    def _needs_an_adapter(self) -> Self:
        for name in ("server", "load_in_4bit"):
            if getattr(self, name) and not self.lora_rank:
                raise ValueError(f"{name} needs an adapter. Remove it, or raise lora_rank above 0")
        return self

    @property
    def scoring_temperature(self) -> float:
        return 1.0

    def suited(self, parameters: int) -> Self:
        """Returns a copy in which the settings that were left alone suit the model's size."""
        values = self._defaults(small=parameters < _SMALL_MODEL_PARAMETERS)
        if self.lora_rank == 0:
            rates = (key for key in type(self).model_fields if key.endswith("learning_rate"))
            values |= {key: values.get(key, getattr(self, key)) / 10 for key in rates}
        # A method that declares one of these settings again has chosen its own default.
        below = takewhile(lambda kind: kind is not TrainSettings, type(self).__mro__)
        own = {key for kind in below for key in get_annotations(kind)} & set(
            TrainSettings.model_fields
        )
        unset = {k: value for k, value in values.items() if k not in self.model_fields_set | own}
        return self.model_copy(update=unset)

    def _defaults(self, small: bool) -> dict[str, Any]:
        return {"epochs": 1, "episodes_per_step": 2, "learning_rate": 5e-4} if small else {}
