"""Outcomes into result rows, with 95% intervals that take the episode as the unit."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import binomtest

_RESAMPLES = 2000


@dataclass(frozen=True, slots=True)
class Outcome:
    """One pair's, state's or episode's value of a metric, from 0 to 1."""

    metric: str
    episode_id: str
    task: str
    value: float
    step: int | None = None
    origin: str | None = None


def summarise(outcomes: Iterable[Outcome], seed: int, **labels: Any) -> list[dict[str, Any]]:
    """For each metric, the total and then its breakdowns by task and by kind of alternative."""
    frame = pd.DataFrame(map(asdict, outcomes))
    if frame.empty:
        return []
    rows = []
    for metric, whole in frame.groupby("metric", sort=False):
        parts: list[tuple[Any, Any, pd.DataFrame]] = [(None, None, whole)]
        parts += [(task, None, part) for task, part in whole.groupby("task") if task]
        parts += [(None, origin, part) for origin, part in whole.groupby("origin")]
        for task, origin, part in parts:
            low, high = _interval(part, "score" in str(metric), seed)
            figures = {"value": float(part["value"].mean()), "low": low, "high": high}
            where = {"task": task, "origin": origin, "metric": metric}
            rows.append({**labels, **where, **figures, "n": len(part)})
    return rows


def _interval(outcomes: pd.DataFrame, graded: bool, seed: int) -> tuple[float, float]:
    by_episode = outcomes.groupby("episode_id")["value"]
    sums, counts = by_episode.sum().to_numpy(), by_episode.count().to_numpy()
    if not graded and (counts == 1).all() and np.isin(sums, (0, 1)).all():
        low, high = binomtest(int(sums.sum()), len(sums)).proportion_ci(method="wilson")
    elif len(sums) == 1:
        # One episode says nothing about how episodes vary.
        low, high = 0, 1
    else:
        low, high = bootstrap(sums, counts, seed)
    return float(low), float(high)


def bootstrap(sums: Any, counts: Any, seed: int) -> tuple[float, float]:
    """The percentile interval of a mean, from each episode's sum and count of values."""
    generator = np.random.default_rng(seed)
    draws = (generator.integers(len(sums), size=len(sums)) for _ in range(_RESAMPLES))
    low, high = np.quantile([sums[d].sum() / counts[d].sum() for d in draws], [0.025, 0.975])
    return float(low), float(high)
