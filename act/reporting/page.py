"""The report as one HTML page, with no script and nothing to fetch."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import combinations
from pathlib import Path
from random import Random
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from act.evaluation.comparison import ArmResults, Row
from act.evaluation.stored import Stored
from act.files import read_jsonl
from act.reporting import tables
from act.reporting.findings import METRIC_NAMES, Findings, metrics_of
from act.runs import Run

_POINTS = 60
_EXAMPLES = 2
_EPISODES = 4
_DECISIONS = 1000


def as_html(findings: Findings) -> str:
    templates = Environment(
        loader=PackageLoader("act.reporting", "."), autoescape=True, undefined=StrictUndefined
    )
    plots: dict[str, list[Row]] = defaultdict(list)
    by_metric = tables.by_metric(findings, findings.totals)
    plotted = next(iter(by_metric))
    for row in by_metric[plotted]:
        plots[tables.place(row)].append(row)
    return templates.get_template("page.html").render(
        findings=findings,
        names=METRIC_NAMES,
        plotted=plotted,
        plots=plots,
        results=tables.by_split(findings),
        paired=tables.paired(findings),
        cost=tables.cost(findings),
        tasks=tables.by_task(findings),
        curves=list(_curves(findings.arms)),
        judged=list(_judged(findings.arms)),
        played=_side_by_side(findings),
        decided=list(_decided(findings.arms)),
        spent=tables.tokens_per_step(findings),
    )


def _curves(arms: Sequence[ArmResults]) -> Iterator[dict[str, Any]]:
    """One for each stage, with a line for each seed."""
    stages: dict[Path, dict[Path, None]] = defaultdict(dict)
    for arm in arms:
        chains = sorted(arm.runs.values(), key=len, reverse=True)
        for chain in chains:
            for first, run in zip(chains[0], chain, strict=False):
                stages[first][run] = None
    for first, runs in stages.items():
        logs = [metrics_of(run) for run in runs]
        key = "reward" if any("reward" in row for log in logs for row in log) else "loss"
        series = [[(r["step"], r[key]) for r in log if r.get(key) is not None] for log in logs]
        lines = [_binned(points) for points in series if points]
        if lines:
            every = np.concatenate(lines)
            steps, low, high = every[:, 0].max(), min(0, every[:, 1].min()), every[:, 1].max()
            drawn = [
                " ".join(
                    f"{x / steps * 100:.1f},{(high - y) / (high - low or 1) * 100:.1f}"
                    for x, y in line
                )
                for line in lines
            ]
            title = {"name": first.name, "stage": Run.open(first).stage, "key": key}
            last = max(points[-1][0] for points in series if points)
            yield title | {"lines": drawn, "steps": last, "low": low, "high": high}


def _binned(points: Sequence[tuple[int, float]]) -> Any:
    parts = np.array_split(np.array(points, dtype=float), min(len(points), _POINTS))
    return np.array([part.mean(axis=0) for part in parts])


def _first_seed(arm: ArmResults) -> list[Stored]:
    return next((stored for stored in arm.evaluations.values() if stored), [])


def _judged(arms: Sequence[ArmResults]) -> Iterator[dict[str, Any]]:
    """Pairs drawn at random from those that each judge got right, and from the rest."""
    for arm in arms:
        rows = [row for s in _first_seed(arm) for row in s.rows_of("replies") if "expert" in row]
        groups = {
            "Right in both orders": [row for row in rows if row["value"] == 1],
            "Wrong in at least one order": [row for row in rows if row["value"] < 1],
        }
        if rows:
            drawn = {
                title: (len(group), Random(0).sample(group, min(len(group), _EXAMPLES)))
                for title, group in groups.items()
            }
            yield {"arm": arm.name, "groups": drawn}


def _decided(arms: Sequence[ArmResults]) -> Iterator[dict[str, Any]]:
    """An agent's decisions in each evaluation, and those that a stage logged as it trained."""
    for arm in arms:
        sources = {f"on {s.env} {s.split}": s.rows_of("decisions") for s in _first_seed(arm)}
        for run in next(iter(arm.runs.values()), [])[-1:]:
            logged = (row for log in sorted(run.glob("samples/*.jsonl")) for row in read_jsonl(log))
            sources["in training, newest first"] = [r for r in logged if "candidates" in r][::-1]
        for where, rows in sources.items():
            if rows:
                yield {"title": f"{arm.name}, {where}", "all": len(rows), "rows": rows[:_DECISIONS]}


def _side_by_side(findings: Findings) -> dict[str, Any] | None:
    """The first two compared arms that played the same episodes. Each one's wins come in turn."""
    played = {
        arm.name: {
            (stored.items, row["split"], row["id"]): row
            for stored in _first_seed(arm)
            for row in stored.rows_of("episodes")
        }
        for arm in findings.arms
    }
    compared = [(row["arm"], row["versus"]) for row in findings.differences]
    for left, right in [*compared, *combinations(played, 2)]:
        both = [
            (row, played[right][key]) for key, row in played[left].items() if key in played[right]
        ]
        if both:
            ahead = [pair for pair in both if pair[0]["score"] > pair[1]["score"]]
            behind = [pair for pair in both if pair[0]["score"] < pair[1]["score"]]
            shown = [*ahead[: _EPISODES // 2], *behind[: _EPISODES // 2]] or both[:_EPISODES]
            counts = {"ahead": len(ahead), "behind": len(behind), "all": len(both)}
            return {"arms": (left, right), "episodes": shown, **counts}
    return None
