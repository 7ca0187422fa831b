"""Carries out a recipe. It lives here because it needs both the builders and the trainer."""

import gc
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import act
from act.config import merge, validate
from act.console import notice
from act.evaluation.settings import EvalSettings
from act.files import require_unused, write_json
from act.methods import method_for
from act.recipes import Recipe, load_recipe
from act.runs import PASSED_TO_EVALUATION
from act_data_builders import PairSettings, build_pairs

FORMAT_VERSION = 1
_PAIRS = "pairs"


@dataclass(frozen=True)
class Job:
    """An evaluation's `work` returns its rows."""

    description: str
    work: Callable[[], Any]


def run_recipe(
    recipe: str | Path, out: str | Path, *, settings: Mapping[str, Any] | None = None
) -> list[dict[str, Any]]:
    """Runs a shipped recipe or a TOML file in the new folder `out`, and returns the result rows."""
    out = Path(out)
    require_unused(out)
    jobs = plan_recipe(recipe, out, settings or {})
    rows: list[dict[str, Any]] = []
    for number, job in enumerate(jobs, 1):
        notice(f"[{number}/{len(jobs)}] {job.description}")
        started = time.monotonic()
        result = job.work()
        if isinstance(result, list):
            rows += result
            write_json(out / "summary.json", {"format_version": FORMAT_VERSION, "rows": rows})
        # A model holds reference cycles, and must be gone before the next one loads.
        gc.collect()
        notice(f"Took {time.monotonic() - started:.0f} s.")
    return rows


def plan_recipe(name: str | Path, out: Path, settings: Mapping[str, Any]) -> list[Job]:
    """Validates every setting, and lists the work in order. Arms share their common stages."""
    recipe = load_recipe(name, dict(settings))
    data = validate(PairSettings, {"seed": recipe.seed} | recipe.data, "the recipe's [data]")
    origin = ", ".join(map(str, data.sources)) or data.env
    jobs = [Job(f"Build pairs from {origin}", partial(build_pairs, out / _PAIRS, data))]
    trained = set()
    for label, arm in recipe.arms.items():
        for length in range(1, len(arm.stages) + 1):
            if (chain := arm.stages[:length]) not in trained:
                trained.add(chain)
                jobs.append(_training(recipe, chain, out))
        jobs += _evaluations(recipe, label, out)
    return jobs


def _training(recipe: Recipe, chain: tuple[str, ...], out: Path) -> Job:
    settings = {"seed": recipe.seed} | recipe.stages[chain[-1]]
    stage = str(settings.pop("stage", chain[-1]))
    validate(method_for(stage).settings, settings, f"the recipe's [stages.{chain[-1]}]")
    before = "+".join(chain[:-1])
    start = {"init": out / before} if before else {"model": recipe.model}
    work = partial(
        act.train, stage, out / _PAIRS, out / "+".join(chain), settings=settings, **start
    )
    return Job(f"Train {chain[-1]} from {before or recipe.model}", work)


def _evaluations(recipe: Recipe, label: str, out: Path) -> Iterator[Job]:
    arm = recipe.arms[label]
    target = out / "+".join(arm.stages) if arm.stages else recipe.model
    where = None if arm.stages else out / "eval"
    defaults = {"seed": recipe.seed} | ({} if arm.stages else _as_trained(recipe))
    for split in recipe.splits:
        settings = merge(defaults, recipe.eval, arm.eval, {"split": split})
        validate(EvalSettings, settings, f"the evaluation of {label!r}")
        work = partial(act.evaluate, target, out / _PAIRS, settings=settings, out=where, arm=label)
        yield Job(f"Evaluate {label} on {split}", work)


def _as_trained(recipe: Recipe) -> dict[str, Any]:
    """The untrained control is prompted and asked as the recipe's first stages are."""
    layers = []
    for name, table in recipe.stages.items():
        fields = method_for(table.get("stage", name)).settings.model_fields
        layers.append({"judge": fields["judge"].default} if "judge" in fields else {})
        layers[-1] |= {key: table[key] for key in PASSED_TO_EVALUATION if key in table}
    return merge(*reversed(layers))
