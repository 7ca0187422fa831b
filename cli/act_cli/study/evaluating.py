"""The jobs of a study that measure runs: to report them, or to choose among them on `dev`."""

import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from act.data.folders import read_data
from act.data.pairs import PairSet
from act.errors import InputError
from act.evaluation.stored import Stored
from act.runtime.console import notice
from act.runtime.files import new_folder


def evaluate_into(
    target: str | Path, data: Path, settings: Mapping[str, Any], arm: str, folder: Path
) -> None:
    from act.evaluator import CACHE, measure

    measure(target, data, settings, arm, folder.parent, folder.name, folder.parents[1] / CACHE)


def keep_best(
    out: Path, runs: Sequence[str], name: str, data: str, settings: Mapping[str, Any], metric: str
) -> None:
    """Copies to `name` the run that does best on `dev`. A tie, or no `dev`, goes to the first."""
    dataset, best = read_data(out / data), runs[0]
    if dataset.episodes_in("dev") if isinstance(dataset, PairSet) else dataset.questions_in("dev"):
        values = {run: _on_dev(out, run, name, data, settings, metric) for run in runs}
        best = max(runs, key=values.__getitem__)
        listed = ", ".join(f"{run} {value:.3f}" for run, value in values.items())
        notice(f"The {metric} on dev is: {listed}. So {name} is {best}.")
    else:
        notice(f"The data has no dev split to choose on, so {name} is {best}.")
    with new_folder(out / name) as partial:
        unneeded = shutil.ignore_patterns("checkpoints", ".*")
        shutil.copytree(out / best, partial, ignore=unneeded, dirs_exist_ok=True)


def _on_dev(
    out: Path, run: str, name: str, data: str, settings: Mapping[str, Any], metric: str
) -> float:
    folder = out / "eval" / f"{name}.choice" / run
    if not folder.exists():
        evaluate_into(out / run, out / data, settings, run, folder)
    values = [one.value for one in Stored.open(folder).outcomes if one.metric == metric]
    if not values:
        raise InputError(
            f"`best_of` chooses by {metric}, which the recipe's [eval] does not measure."
        )
    return fmean(values)
