"""What `build_pairs` can be asked for."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from act.config import Mark, split_commas, split_paths
from act.config.settings import DecodingSettings, RequestSettings, Seed
from act.data.records import Split

Kind = Literal["policy", "matched", "admissible", "mirrored"]
Role = Literal["system", "user", "assistant", "tool"]
_FOR_LOGS = (
    *("ood_field", "skip_broken", "drop_too_long", "min_score", "group_field", "messages_field"),
    *("reader", "tools", "outcome_fields", "outcome_values", "split_values", "role_values"),
)


class PairSettings(RequestSettings, DecodingSettings):
    """The decoding settings say how `model` proposes alternatives, and how it plays."""

    env: str | None = None
    """A built-in name or `package.module:Class`. Unset, it is ScienceWorld, or with logs none."""
    env_options: dict[str, Any] = Field(default_factory=dict)
    """The environment's own options."""
    model: str | None = None
    """The model, run or endpoint that `policy` alternatives are sampled from."""
    alternatives: list[Kind] = Field(default=["matched"], min_length=1)
    """The kinds of alternative. With a `model`, the default is `policy`."""
    episodes: int | None = Field(default=None, ge=1)
    """The most episodes in each split. Unset, every task is played."""
    train_episodes: int | None = Field(default=None, ge=1)
    """The most episodes in `train`. Unset, it is `episodes`."""
    alternatives_per_state: int = Field(default=1, ge=1, le=1000)
    """How many alternatives of each kind a state gets: the paper's K."""
    temperature: float = Field(default=1.0, gt=0)
    """The temperature at which `policy` alternatives are sampled."""
    max_prompt_tokens: int = Field(default=4096, ge=1)
    """The longest prompt that `model` is given."""
    simulators: Annotated[int, Mark.MAY_CHANGE] = Field(default=2, ge=1, le=256)
    """How many episodes are played side by side. With `played`, the default is that of
    `act eval`."""
    seed: Seed = 0
    """The seed of the alternatives. It does not change a simulator's tasks."""
    verify: bool = False
    """Plays each alternative, and drops its pair if it is as good as the expert's action."""
    require_pairs: bool = True
    """If false, episodes without any pair are no error. Imitation needs none."""
    mine: str | None = None
    """A pairs folder whose training episodes get new alternatives."""
    played: list[Split] = Field(default_factory=list)
    """With `mine`, the splits whose tasks `model` plays. The new folder holds those episodes, with
    a pair wherever the environment's `advise()` would have acted otherwise."""
    sources: list[str] = Field(default_factory=list)
    """Logs to read in place of playing `env`: files, folders or Hub data sets."""
    ood_field: str | None = None
    """A field of the logs, some of whose values are held out as `ood`."""
    ood_values: list[str] = Field(default_factory=list)
    """The values to hold out. Unset, a fifth of the field's values are drawn."""
    held_out_share: float = Field(default=0.1, ge=0, le=0.4)
    """The share of a log that goes to each of `dev` and `id`."""
    group_field: str | None = None
    """The field that names an episode's task, or several, as in `domain,task_id`. Unset, `task_id`,
    `session_id` and the like are looked for."""
    messages_field: str | None = None
    """Where a record keeps its messages, as in `data.turns`."""
    reader: str | None = None
    """Your `package.module:function`, which turns a record into a form that act reads."""
    tools: str | None = None
    """A JSON file of tool schemas, for records that list none."""
    outcome_fields: list[str] = Field(default_factory=list)
    """The only fields that say how an episode ended, as in `eval.passed`, or `none`. Unset, they
    are found by their names."""
    outcome_values: dict[str, Literal["success", "failure", "unknown"]] = Field(
        default_factory=dict
    )
    """What a log's own outcomes mean, as in `outcome_values.escalated=failure`."""
    split_values: dict[str, Split] = Field(default_factory=dict)
    """What a log's own names of splits mean, as in `split_values.canary=dev`."""
    role_values: dict[str, Role] = Field(default_factory=dict)
    """What a log's own names of speakers mean, as in `role_values.customer=user`."""
    failed_pairs: Literal["same_state", "same_calls", "none"] = "same_state"
    """Where a won and a lost try at one task must agree, for their next actions to make a pair."""
    min_score: float | None = None
    """The lowest score of a success, if no flag or status says failure. Scores above 1 need it."""
    skip_broken: bool = False
    """Counts and leaves out a broken record, which otherwise ends the build."""
    max_step_chars: int = Field(default=16_000, ge=1)
    """A longer step, with its system prompt, tools and goal, is reported. It is never cut."""
    drop_too_long: bool = False
    """Leaves out an episode that has a step over `max_step_chars`."""
    max_line_bytes: int = Field(default=64 << 20, ge=1, le=1 << 40)
    """The longest line of a log."""
    max_file_bytes: int = Field(default=512 << 20, ge=1)
    """The largest file that is read whole, and not by line or by row."""

    @model_validator(mode="before")
    @classmethod
    def _default_env(cls, values: Any) -> Any:
        if isinstance(values, dict) and not any(map(values.get, ("env", "sources", "mine"))):
            return {**values, "env": "scienceworld"}
        return values

    _paths = field_validator("sources", mode="before")(split_paths)

    @field_validator("ood_values", mode="before")
    @classmethod
    def _as_texts(cls, given: Any) -> Any:
        given = split_commas(given)
        listed = given if isinstance(given, list | tuple) else [given]
        return [str(one).lower() if isinstance(one, bool) else str(one) for one in listed]

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        if "" in self.sources:
            raise ValueError("--from is empty. Name a file, a folder or a Hub data set")
        for name in _FOR_LOGS:
            if getattr(self, name) and not self.sources:
                raise ValueError(f"{name!r} applies to logs only. Name them with --from")
        if self.verify and self.sources:
            raise ValueError("'verify' replays a simulator's own tasks, so it cannot check logs")
        if self.mine:
            counts = () if self.played else ("episodes", "train_episodes")
            for name in ("env", "env_options", "sources", *counts):
                if getattr(self, name):
                    raise ValueError(f"--mine takes its episodes from {self.mine}. Remove {name!r}")
            if not self.model:
                raise ValueError("--mine samples a model's mistakes. Give one with --model")
        if self.played and not (self.mine and self.alternatives == ["policy"]):
            raise ValueError("'played' needs --mine and --model, and no other --alternatives")
        if "policy" not in self.alternatives:
            self.require_defaults(DecodingSettings.model_fields, "without 'policy' alternatives")
        if self.ood_values and not self.ood_field:
            raise ValueError("'ood_values' are values of a field. Name it with --ood-field")
        return self

    @model_validator(mode="before")
    @classmethod
    def _default_kind(cls, values: Any) -> Any:
        if isinstance(values, dict) and values.get("alternatives") is None:
            return {**values, "alternatives": ["policy" if values.get("model") else "matched"]}
        return values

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
