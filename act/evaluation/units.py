"""Which episodes are tries at one task, and whether there are enough tasks for a verdict."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from act.data.folders import Data
from act.data.pairs import PairSet
from act.data.records import Episode
from act.evaluation.intervals import TASKS_NEEDED
from act.evaluation.summary import Outcome

LIVE_METRICS = ("success", "score")


def grouped(outcomes: Iterable[Outcome], data: PairSet) -> list[Outcome]:
    """The outcomes of the folder's episodes, each with its task as its `group`."""
    tasks = _tasks(data)
    return [
        one
        if one.group or one.metric in LIVE_METRICS
        else replace(one, group=tasks.get(one.episode_id, ""))
        for one in outcomes
    ]


def too_few_tasks(data: Data, metric: str, settings: Mapping[str, Any]) -> str | None:
    """Why an evaluation with these settings could give no verdict on `metric`, if that is so."""
    split, most = settings.get("split", "id"), settings.get("episodes")
    if not isinstance(data, PairSet):
        count = len({(one.text, one.choices) for one in data.splits.get(split, ())[:most]})
    elif metric in LIVE_METRICS:
        count = settings.get("live_episodes") or most or len(data.episodes_in(split))
    else:
        tasks = _tasks(data)
        count = len({tasks[episode.id] for episode in data.episodes_in(split)[:most]})
    if count >= TASKS_NEEDED:
        return None
    return (
        f"There will be no verdict on the {split} split: it needs at least {TASKS_NEEDED} tasks, "
        f"and {metric} is measured on {count}. Hold out more tasks, and evaluate them all."
    )


def _tasks(data: PairSet) -> dict[str, str]:
    """Logged episodes that name no task are tries at one if they open alike.

    An opening that `train` has too is a mere greeting, since tries are kept in one split.
    """
    logged = bool(data.manifest.get("settings", {}).get("sources"))
    greetings = set(map(_opening, data.episodes_in("train")))
    firsts: dict[tuple[str, str], str] = {}
    tasks = {}
    for episode in data.episodes.values():
        first = firsts.setdefault(_opening(episode), episode.group or episode.id)
        alike = logged and _opening(episode) not in greetings
        tasks[episode.id] = episode.group or (first if alike else episode.id)
    return tasks


def _opening(episode: Episode) -> tuple[str, str]:
    return episode.goal, episode.steps[0].observation
