"""Outcomes into result rows, with 95% intervals that take the task as the unit."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from statistics import fmean
from typing import Any

import numpy as np

from act.evaluation.intervals import rate_interval

Row = dict[str, Any]
Item = tuple[str, int | None, str | None, int]
"""An episode, a step and a kind of alternative, and which of that step's pairs it is."""

UNSCORED, UNANSWERED, CUT_OFF = FLAGS = "unscored", "unanswered", "cut_off"
"""The checker or simulator failed; a reply named no answer; a reply met its limit of tokens."""
_UNSCORED_SHARE = 0.1
_MAYBE_SEEN = "it is unknown whether the model was trained on these tasks"
_REMARKS = {
    "seen": "{} left out, since the model was trained on them",
    UNSCORED: "{} unscored, since the checker or simulator failed",
    UNANSWERED: "{} with a reply that named no answer",
    CUT_OFF: "{} cut off at the limit of tokens",
    "decoded_freely": "{} decoded freely where no valid actions were listed",
    "unpaired": "{} more measured on one side only",
}


@dataclass(frozen=True, slots=True)
class Outcome:
    """One pair's, state's or episode's value of a metric, from 0 to 1.

    `task` is the type of task. Outcomes of one `group`, or else of one episode, are of one task.
    `flag` is one of `FLAGS`, and an unscored outcome has the value 0. `unlisted` is the share of
    its states without valid actions or tools that decoding could keep to.
    """

    metric: str
    episode_id: str
    task: str
    value: float
    step: int | None = None
    origin: str | None = None
    _: KW_ONLY
    group: str = ""
    flag: str = ""
    unlisted: float = 0

    @property
    def most(self) -> float:
        """The highest that the value could be."""
        return 1.0 if self.flag == UNSCORED else self.value


Items = dict[Item, Outcome]


def too_many_unscored(unscored: int, total: int) -> bool:
    """Whether the figures would say more about the checker or simulator than about the agent."""
    return 0 < unscored == total or unscored > max(1, _UNSCORED_SHARE * total)


def remarks(row: Mapping[str, Any]) -> list[str]:
    """In words, the counts that qualify a row's figures."""
    return [
        _MAYBE_SEEN if row[key] == "unknown" else words.format(row[key])
        for key, words in _REMARKS.items()
        if row.get(key)
    ]


def summarise(outcomes: Iterable[Outcome], **labels: Any) -> list[Row]:
    """For each metric, the total and then its breakdowns by task and by kind of alternative."""
    return [row for items in by_item(outcomes).values() for row in metric_rows([items], labels)]


def by_item(outcomes: Iterable[Outcome]) -> dict[str, Items]:
    """Each metric's outcomes."""
    found: dict[str, Items] = defaultdict(dict)
    seen: Counter[object] = Counter()
    for one in outcomes:
        place = one.episode_id, one.step, one.origin
        seen[one.metric, place] += 1
        found[one.metric][*place, seen[one.metric, place]] = one
    return found


def metric_rows(seeds: Sequence[Items], labels: Mapping[str, Any]) -> Iterator[Row]:
    """One metric's rows. Each item is averaged over the seeds that have it."""
    every = {key: one for items in seeds for key, one in items.items()}
    tasks, origins = defaultdict(list), defaultdict(list)
    for key, one in every.items():
        tasks[one.task].append(key)
        origins[one.origin or ""].append(key)
    parts: list[tuple[str | None, str | None, list[Item]]] = [(None, None, list(every))]
    parts += [(task, None, tasks[task]) for task in sorted(tasks) if task]
    parts += [(None, origin, origins[origin]) for origin in sorted(origins) if origin]
    decoded = {"decoding": "free"} if all(one.unlisted == 1 for one in every.values()) else {}
    for task, origin, keys in parts:
        ranges = [{k: (s[k].value, s[k].value, s[k].most) for k in keys if k in s} for s in seeds]
        value, least, most, items = by_task(ranges, {key: every[key] for key in keys})
        low, high = map(float, rate_interval(least, most, items))
        where = {"task": task, "origin": origin, "metric": every[keys[0]].metric}
        figures = {"value": value, "low": low, "high": high, "n": len(keys), "tasks": len(items)}
        counts = flag_counts(seeds, keys)
        if free := sum(every[k].unlisted > 0 and every[k].flag != UNSCORED for k in keys):
            counts["decoded_freely"] = free
        yield {**labels, **where, **figures, **counts, **decoded}


def by_task(seeds: Sequence[Mapping[Item, Sequence[float]]], items: Items) -> tuple[Any, ...]:
    """From each item's value, least and most: the mean value, and the arguments of an interval."""
    table = np.array([[seed.get(key, [np.nan] * 3) for key in items] for seed in seeds], float)
    table = table[~np.isnan(table).all((1, 2))]
    table = np.where(np.isnan(table), np.nanmean(table, 0), table)
    names = [one.group or one.episode_id for one in items.values()]
    _, task, counts = np.unique(names, return_inverse=True, return_counts=True)
    least, most = (
        np.array([np.bincount(task, seed[:, end]) for seed in table]) / counts for end in (1, 2)
    )
    return fmean(table[..., 0].flat), least, most, counts


def flag_counts(seeds: Sequence[Items], keys: Iterable[Item]) -> dict[str, int]:
    """How many of the items have each flag, in any seed."""
    found = Counter(flag for key in keys for flag in {s[key].flag for s in seeds if key in s})
    return {flag: found[flag] for flag in FLAGS if found[flag]}
