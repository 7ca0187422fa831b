"""Finds out, before a study trains, whether its tests can show anything."""

from typing import Any

from act.data.folders import Data, read_data
from act.data.provenance import Provenance
from act.data.questions.folder import QuestionSet
from act.errors import InputError
from act.evaluation.units import too_few_tasks
from act.runtime.console import notice
from act_cli.study.plan import Plan


def check_data(plan: Plan, job: str) -> None:
    """Does nothing unless `job` has built the study's data, or a stage's own."""
    if plan.jobs[job].kind != (plan.data,) or not plan.jobs[job].marker.exists():
        return
    data = read_data(plan.out / plan.data)
    provenance = Provenance.of(plan.recipe.model, data=data)
    provenance.learn(data if job == plan.data else read_data(plan.out / job), {})
    try:
        for settings in _evaluations(plan, compared=False):
            _require_held_out(provenance, data, settings)
    except InputError as error:
        raise InputError(f"No stage can train on {plan.out / job}, since then {error}") from None
    if job == plan.data:
        primary = plan.recipe.primary
        warnings = (too_few_tasks(data, primary, one) for one in _evaluations(plan, compared=True))
        for warning in filter(None, dict.fromkeys(warnings)):
            notice(warning)


def _evaluations(plan: Plan, compared: bool) -> list[dict[str, Any]]:
    """The distinct scopes of those on the study's data, or of those in arms that have a control."""
    arms = (arm for arm in plan.arms.values() if arm.versus or not compared)
    names = (name for arm in arms for one in arm.replicates for name in one.evaluations)
    asked = (plan.jobs[name].definition for name in names)
    keys = "split", "episodes", "live_episodes"
    scopes = dict.fromkeys(tuple(map(one.get, keys)) for one in asked if not one.get("questions"))
    return [dict(zip(keys, scope, strict=True)) for scope in scopes]


def _require_held_out(provenance: Provenance, data: Data, settings: dict[str, Any]) -> None:
    split, most = settings["split"], settings["episodes"]
    if isinstance(data, QuestionSet):
        provenance.held_out_questions(data.splits[split][:most], data, split, data.folder)
    else:
        provenance.held_out(data, split, most)
