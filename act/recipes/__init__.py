"""Recipes: data, arms and evaluations in one TOML file."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import Field, StringConstraints, model_validator

from act.config import Settings, merge, read_toml, validate
from act.errors import InputError
from act.settings import Seed

if TYPE_CHECKING:
    from act.pairs import PairSet

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_SHIPPED = Path(__file__).parent

# Names become folders.
Name = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9][A-Za-z0-9_-]*$")]


class Arm(Settings):
    """A chain of entries of `stages`; an empty one is the untrained model."""

    stages: tuple[Name, ...]
    eval: dict[str, Any] = Field(default_factory=dict)


class Recipe(Settings):
    """An entry of `stages` holds a stage's settings, and `stage` where its name is not one."""

    format_version: Literal[1] = 1
    model: str = DEFAULT_MODEL
    seed: Seed = 0
    data: dict[str, Any]
    stages: dict[Name, dict[str, Any]] = Field(default_factory=dict)
    arms: dict[str, Arm] = Field(min_length=1)
    splits: tuple[Literal["dev", "id", "ood"], ...] = Field(("id", "ood"), min_length=1)
    eval: dict[str, Any] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _arms_name_stages(self) -> Self:
        if taken := {"pairs", "eval"} & self.stages.keys():
            raise ValueError(f"the folder {min(taken)!r} is act's own, so rename that stage")
        for name, arm in self.arms.items():
            if "split" in self.eval | arm.eval:
                raise ValueError("set `splits` at the top of the recipe, not `split` under eval")
            for stage in arm.stages:
                if stage not in self.stages:
                    raise ValueError(f"the arm {name!r} needs a table [stages.{stage}]")
        return self


def shipped_recipes() -> list[str]:
    return sorted(path.stem for path in _SHIPPED.glob("*.toml"))


def load_recipe(name: str | Path, overrides: dict[str, Any] | None = None) -> Recipe:
    """`name` is a shipped recipe or a TOML file."""
    path = _SHIPPED / f"{name}.toml" if name in shipped_recipes() else Path(name)
    if not path.exists():
        raise InputError(
            f"No recipe {str(name)!r}. Give a TOML file or one of: {', '.join(shipped_recipes())}."
        )
    return validate(Recipe, merge(read_toml(path), overrides or {}), f"the recipe {name}")


def default_stage_settings(stage: str, data: "PairSet") -> dict[str, Any]:
    """The quickstart's settings for a stage. On other data than its own, only the judge."""
    quickstart = load_recipe("quickstart")
    settings = dict(quickstart.stages.get(stage, {}))
    built = data.manifest.get("settings", {})
    own = merge(built, quickstart.data) == built
    return settings if own else {key: value for key, value in settings.items() if key == "judge"}
