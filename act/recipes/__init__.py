"""Recipes: TOML files that define a study's data, the arms that it compares, and their tests."""

import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self, get_args

from pydantic import Field, PositiveInt, StringConstraints, model_validator

from act.agents.decoding import Decoding
from act.config import Settings, merge, read_toml, validate
from act.config.lengths import LENGTHS, merge_training
from act.config.settings import Seed
from act.data.runs import START, WINNER
from act.errors import InputError

if TYPE_CHECKING:
    from act.data.folders import Data

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RUN = "run:"
"""The prefix of a setting such as `run:critic+imitation`, which names a run of the same study."""
_SHIPPED = {
    path.stem: path
    for pattern in ("recipes/*.toml", "methods/*/*.toml")
    for path in Path(__file__).parents[1].glob(pattern)
}

# Names become folders.
Name = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9][A-Za-z0-9_-]*$")]
Primary = Literal[
    "action_accuracy", "success", "score", "judgment_accuracy", "answer_accuracy", "answer_score"
]
Resource = Literal["demonstrations", "simulator", "expert"]
RESOURCES: tuple[Resource, ...] = get_args(Resource)
"""What a user can supply for training, from least to most. An `expert` can label any state."""


class Arm(Settings):
    """One model that a study compares: its `stages`, trained in order, or none for the base model.

    `versus` names its baseline arms. `needs` is what its training requires: demonstrations, a
    simulator or an expert, in rising order. Of the arms that set `needs`, a study by default runs
    only the most demanding ones that the user's data allows.
    """

    stages: tuple[Name, ...]
    seeds: tuple[Seed, ...] | None = Field(None, min_length=1)
    versus: tuple[str, ...] = ()
    needs: Resource | None = None
    eval: dict[str, Any] = Field(default_factory=dict)


class Recipe(Settings):
    """The definition of a study: its data, its training stages and the arms that it compares.

    Each table of `stages` trains the stage of its own name, unless it sets `stage`.
    """

    format_version: Literal[1] = 1
    model: str = DEFAULT_MODEL
    seed: Seed = 0
    seeds: tuple[Seed, ...] | None = Field(None, min_length=1)
    primary: Primary = "action_accuracy"
    equal_tokens: bool = True
    decide: bool = False
    """Tests only the run that does best on `dev`, beside the untrained model and the control."""
    budget: PositiveInt | None = None
    """Sets each size that `per_budget` lists, to that multiple of this number."""
    per_budget: dict[str, Any] = Field(default_factory=dict)
    without_expert: dict[str, Any] = Field(default_factory=dict)
    """Changes to the recipe for a simulator that has no expert, whose place the model takes."""
    data: dict[str, Any]
    stages: dict[Name, dict[str, Any]] = Field(default_factory=dict)
    arms: dict[str, Arm] = Field(min_length=1)
    splits: tuple[Literal["dev", "id", "ood"], ...] = Field(("id", "ood"), min_length=1)
    eval: dict[str, Any] = Field(default_factory=dict)
    questions: dict[Name, dict[str, Any]] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _names_resolve(self) -> Self:
        if taken := {str(self.data.get("kind", "pairs")), "eval"} & self.stages.keys():
            raise ValueError(f"the folder {min(taken)!r} is act's own, so rename that stage")
        if len({folder_name(name).lower() for name in self.arms}) < len(self.arms):
            raise ValueError("two arms would share a folder, so let their letters or digits differ")
        if len({name.lower() for name in self.stages}) < len(self.stages):
            raise ValueError("two stages would share a folder, so let more than their case differ")
        for name, table in self.stages.items():
            rivals = table.get("best_of", [name])
            known = isinstance(rivals, list) and all(
                str(rival) in self.stages or str(rival).startswith(RUN) for rival in rivals
            )
            if not (rivals and known) or ("best_of" in table and len(table) > 1):
                raise ValueError(f"`best_of` must list stages, and be all of [stages.{name}]")
        for name, arm in self.arms.items():
            if {"split", "questions"} & (self.eval | arm.eval).keys():
                raise ValueError("set `splits` and `questions` at the recipe's top, not under eval")
            for stage in arm.stages:
                if stage not in self.stages:
                    raise ValueError(f"the arm {name!r} needs a table [stages.{stage}]")
            for other in arm.versus:
                if other not in self.arms or other == name:
                    raise ValueError(f"the `versus` of {name!r} must name other arms")
                ours, theirs = (Decoding.of(self.eval | a.eval) for a in (arm, self.arms[other]))
                if ours != theirs:
                    raise ValueError(
                        f"{name!r} decodes as {ours.label!r} and its control {other!r} as "
                        f"{theirs.label!r}, so give both the same decoding settings"
                    )
        for name, table in self.questions.items():
            if "source" not in table:
                raise ValueError(f"[questions.{name}] needs a `source`")
        if self.budget and not self.per_budget:
            raise ValueError("`budget` has no effect without a table [per_budget]")
        return self

    def given(self, resource: Resource, asked: Collection[str] = ()) -> "Recipe":
        """Returns the recipe with only the arms that suit a user who has `resource`.

        Of the arms whose `needs` the user can meet, it keeps those whose need comes latest in
        `RESOURCES`, and those named in `asked`. It also keeps the arms without `needs`, and the
        baselines of every arm kept.
        """
        possible = RESOURCES[: RESOURCES.index(resource) + 1]
        needs = [arm.needs for arm in self.arms.values() if arm.needs in possible]
        best = max(needs, key=RESOURCES.index, default=None)
        kept = {name for name, arm in self.arms.items() if arm.needs in (None, best)}
        kept |= {name for name, arm in self.arms.items() if name in asked and arm.needs in possible}
        kept |= {other for name in kept for other in self.arms[name].versus}
        if not kept:
            raise InputError(f"Every arm needs more than the data's {resource}. Add --env.")
        update: dict[str, Any] = {"arms": {n: arm for n, arm in self.arms.items() if n in kept}}
        if resource == "demonstrations" and self.primary in ("success", "score"):
            # A logged expert may rightly repeat itself.
            offline = {"measures": ["action"], "avoid_loops": False, "avoid_repeats": False}
            update |= {"primary": "action_accuracy", "eval": self.eval | offline}
        return self.model_copy(update=update)

    def with_equal_controls(self) -> "Recipe":
        """Adds, for each arm compared with imitation, an imitation baseline of as many tokens.

        More training alone can make an agent better, even once its loss is near zero.
        """
        stages, arms = dict(self.stages), dict(self.arms)
        for name, arm in self.arms.items():
            controls = [(other, self.arms[other]) for other in arm.versus]
            plain = [
                (other, control) for other, control in controls if self._only_imitates(control)
            ]
            budgets = {self._budget(control.stages) for _, control in plain}
            if not (plain and arm.stages) or self._budget(arm.stages) in budgets:
                continue
            label, control = plain[0]
            longer = folder_name(f"{label}-as-long-as-{name}").replace("+", "-")
            if longer in self.stages:
                raise InputError(
                    f"act adds the stage {longer} itself, from [stages.{control.stages[0]}]. "
                    "Change that table instead, or set equal_tokens=false."
                )
            table = self.stages[control.stages[0]]
            stages[longer] = {key: x for key, x in table.items() if key not in LENGTHS}
            stages[longer] |= {"stage": "imitation", "tokens_of": name}
            own = {"stages": (longer,), "versus": (), "seeds": arm.seeds, "needs": arm.needs}
            arms[longer] = control.model_copy(update=own)
            arms[name] = arm.model_copy(update={"versus": (*arm.versus, longer)})
        return self.model_copy(update={"stages": stages, "arms": arms})

    def decided(self) -> "Recipe":
        """Rewrites the recipe to pick the best of all its runs on `dev`, and test that winner.

        The new recipe's arms are the untrained model, the winner, and the baseline that each
        original arm lists last in `versus`.
        """
        chains = (arm.stages[: n + 1] for arm in self.arms.values() for n in range(len(arm.stages)))
        stages = {
            name: table | {"tokens_of": RUN + "+".join(self.chain_of(table["tokens_of"]))}
            if table.get("tokens_of") in self.arms
            else table
            for name, table in self.stages.items()
        }
        stages[WINNER] = {"best_of": [RUN + "+".join(chain) for chain in dict.fromkeys(chains)]}
        controls = {
            name: self.arms[name].model_copy(update={"versus": ()})
            for arm in self.arms.values()
            for name in arm.versus[-1:]
        }
        if {START, WINNER} & {*self.stages, *self.arms} or any(a.eval for a in self.arms.values()):
            raise InputError(
                f"With `decide`, the names {START} and {WINNER} are act's own, and every arm is "
                "evaluated alike. Rename that arm or stage, or move its `eval` to the top."
            )
        winner = Arm(stages=(WINNER,), seeds=None, versus=(START, *controls))
        arms = {START: Arm(stages=(), seeds=None), **controls, WINNER: winner}
        return self.model_copy(update={"stages": stages, "arms": arms})

    def _only_imitates(self, arm: Arm) -> bool:
        tables = [(name, self.stages[name]) for name in arm.stages]
        kinds = [
            table.get("stage", name) for name, table in tables if not table.get("judge_weight")
        ]
        return len(tables) == 1 and kinds == ["imitation"]

    def _budget(self, chain: tuple[str, ...], within: tuple[str, ...] = ()) -> tuple[str, ...]:
        """Returns the stages whose token count is the training budget of the stages `chain`.

        That is `chain` itself, unless it copies another run's budget with `tokens_of`, or picks
        with `best_of` among runs that all have one budget. `within` guards against cycles.
        """
        table = self.stages[chain[0]] if len(chain) == 1 and chain[0] not in within else {}
        if "tokens_of" in table:
            return self._budget(self.chain_of(table["tokens_of"]), (*within, *chain))
        rivals = (self.rival(entry) for entry in table.get("best_of", ()))
        budgets = {self._budget(rival, (*within, *chain)) for rival in rivals}
        return budgets.pop() if len(budgets) == 1 else chain

    def rival(self, entry: str, earlier: Sequence[str] = ()) -> tuple[str, ...]:
        """Returns the stages that train one candidate, `entry`, of a `best_of` list.

        An entry such as `run:first+second` names them all. Any other is one stage, which is trained
        after the `earlier` ones.
        """
        return self.chain_of(entry) if entry.startswith(RUN) else (*earlier, entry)

    def chain_of(self, name: Any) -> tuple[str, ...]:
        """Returns the stages of an arm, or those that a name such as `run:first+second` lists."""
        if isinstance(name, str) and name.startswith(RUN):
            chain = tuple(name.removeprefix(RUN).split("+"))
            if missing := [stage for stage in chain if stage not in self.stages]:
                raise InputError(f"The recipe's {name} needs a table [stages.{missing[0]}].")
            return chain
        if str(name) not in self.arms or not self.arms[str(name)].stages:
            raise InputError(
                f"`tokens_of` must name an arm that trains or a run, and not {name!r}."
            )
        return self.arms[str(name)].stages

    def seeds_of(self, arm: Arm) -> tuple[int, ...]:
        return tuple(dict.fromkeys(arm.seeds or self.seeds or (self.seed,)))


def folder_name(label: str) -> str:
    return re.sub(r"[^\w+-]+", "_", label) or "_"


def shipped_recipes() -> list[str]:
    return sorted(_SHIPPED)


def load_recipe(name: str | Path, overrides: dict[str, Any] | None = None) -> Recipe:
    """Loads a shipped recipe or a TOML file, applies `overrides`, and adds equal-token
    baselines."""
    files, given, where = _read(name, Path()), overrides or {}, f"the recipe {name}"
    recipe = validate(Recipe, merge_training(*files, given), where)

    def sizes(layer: dict[str, Any]) -> Any:
        return _scaled(layer.get("per_budget", {}), recipe.budget) if recipe.budget else {}

    # A file's [per_budget] overrules that file, and gives way to a file that extends it.
    layers = [layer for file in files for layer in (file, sizes(file))]
    if "model" in given and "model" in recipe.data:
        layers.append({"data": {"model": recipe.model}})
    recipe = validate(Recipe, merge_training(*layers, sizes(given), given), where)
    return recipe.with_equal_controls() if recipe.equal_tokens else recipe


def _scaled(shares: Any, budget: int) -> Any:
    if isinstance(shares, dict):
        return {key: _scaled(share, budget) for key, share in shares.items()}
    if not isinstance(shares, int | float):
        raise InputError(f"[per_budget] holds numbers, and not {shares!r}. Correct it.")
    return max(1, round(shares * budget))


def _read(
    name: str | Path, folder: Path, extended_by: tuple[Path, ...] = ()
) -> list[dict[str, Any]]:
    """Reads a recipe's file, after any that it `extends`. Paths are relative to `folder`."""
    path = _SHIPPED[name] if name in _SHIPPED else folder / name
    if not path.exists():
        raise InputError(
            f"No recipe {str(path)!r}. Give a TOML file or one of: {', '.join(shipped_recipes())}."
        )
    if path.resolve() in extended_by:
        raise InputError(f"The recipe {path} extends itself. Name another in `extends`.")
    values = read_toml(path)
    if "extends" not in values:
        return [values]
    base = _read(str(values.pop("extends")), path.parent, (*extended_by, path.resolve()))
    return [*base, values]


def default_stage_settings(stage: str, data: "Data") -> dict[str, Any]:
    """Returns the quickstart recipe's settings for `stage` if `data` is the quickstart's, and
    otherwise only its `judge` setting."""
    quickstart = load_recipe("quickstart")
    settings = dict(quickstart.stages.get(stage, {}))
    built = data.manifest.get("settings", {})
    own = merge(built, quickstart.data) == built
    return settings if own else {key: value for key, value in settings.items() if key == "judge"}
