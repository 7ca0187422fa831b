"""Carries out a recipe, from wherever an earlier attempt stopped."""

import gc
import json
import time
from collections import defaultdict
from collections.abc import Mapping
from datetime import timedelta
from pathlib import Path
from statistics import fmean
from typing import Any

from act.console import notice
from act.errors import InputError
from act.files import new_folder, sole_writer
from act.runs import kind_of
from act.settings import FREE_TO_CHANGE
from act.studies import JobRecord, Study
from act_cli.study_plan import Plan, plan_recipe


def run_recipe(
    recipe: str | Path, out: str | Path, *, settings: Mapping[str, Any] | None = None
) -> list[dict[str, Any]]:
    """Runs a shipped recipe or a TOML file in the folder `out`, and returns the result rows.

    Work that `out` already holds is kept, and refused if the recipe now asks for it differently.
    """
    out = Path(out)
    plan = plan_recipe(recipe, out, settings or {})
    study = plan.study()
    if kind_of(out) != "study":
        with new_folder(out) as partial:
            study.save(partial)
    with sole_writer(out):
        study.jobs = _kept_jobs(plan, Study.open(out))
        study.save(out)
        _work(plan, study)
        return study.write_summary(out)


def _kept_jobs(plan: Plan, earlier: Study) -> dict[str, JobRecord]:
    kept = {name: job for name, job in earlier.jobs.items() if (plan.out / name).exists()}
    for name, job in plan.jobs.items():
        if name not in kept:
            continue
        before, now = kept[name].definition, json.loads(json.dumps(job.definition))
        faults = [
            f"its {key} was {before.get(key)!r} and is now {now.get(key)!r}"
            for key in sorted(before.keys() | now.keys())
            if before.get(key) != now.get(key) and key not in FREE_TO_CHANGE
        ]
        faults += [
            f"the work before it, {n}, is gone" for n in now.get("inputs", ()) if n not in kept
        ]
        if faults:
            raise InputError(
                f"Cannot reuse {plan.out / name}: {faults[0]}. "
                "Restore that, remove this folder, or choose a new --out."
            )
    if kept and earlier.primary != plan.recipe.primary:
        raise InputError(
            f"The primary metric of {plan.out} was fixed as {earlier.primary} before its results "
            "were known. Restore it, or choose a new --out."
        )
    return kept


def _work(plan: Plan, study: Study) -> None:
    if done := sum(job.marker.exists() for job in plan.jobs.values()):
        notice(f"{done} of {len(plan.jobs)} jobs in {plan.out} are finished, and are skipped.")
    for number, (name, job) in enumerate(plan.jobs.items(), 1):
        if job.marker.exists():
            continue
        notice(f"[{number}/{len(plan.jobs)}] {job.description}")
        record = study.jobs.setdefault(name, JobRecord(definition=job.definition))
        study.save(plan.out)
        started = time.monotonic()
        try:
            job.work()
        finally:
            seconds = time.monotonic() - started
            record.seconds += seconds
            study.save(plan.out)
        # A model holds reference cycles, and must be gone before the next one loads.
        gc.collect()
        notice(f"Took {seconds:.0f} s.{time_left(plan, study)}")


def time_left(plan: Plan, study: Study) -> str:
    """Each job to come is taken to last as long as the finished ones that are most like it."""
    taken = defaultdict(list)
    waiting = [job for job in plan.jobs.values() if not job.marker.exists()]
    for name, job in plan.jobs.items():
        if job.marker.exists() and name in study.jobs:
            for length in range(1, len(job.kind) + 1):
                taken[job.kind[:length]].append(study.jobs[name].seconds)
    guesses = []
    for job in waiting:
        kinds = (job.kind[:length] for length in range(len(job.kind), 0, -1))
        guesses += [fmean(taken[kind]) for kind in kinds if kind in taken][:1]
    if not guesses:
        return ""
    unknown = len(waiting) - len(guesses)
    besides = f", besides {unknown} jobs unlike any so far" if unknown else ""
    return f" About {timedelta(seconds=round(sum(guesses)))} left{besides}."
