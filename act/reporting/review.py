"""A reviewed log as one HTML page, with no script and nothing to fetch."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from jinja2 import Environment, PackageLoader, StrictUndefined

from act.agents.calibration import AT_CHANCE
from act.data.records import Episode

Row = Mapping[str, Any]
R = TypeVar("R", bound=Row)

_MOST_EPISODES = 200


def scored(rows: Sequence[R]) -> list[R]:
    return [row for row in rows if row["mistake"] is not None]


def caveats(rows: Sequence[Row]) -> list[str]:
    """What a reader must know before trusting the ranking."""
    said = []
    if unscored := [row for row in rows if row["mistake"] is None]:
        said.append(
            "{count:,} of {total:,} steps could not be scored. The first is step {step} of episode "
            "{episode}: {unscored}".format(count=len(unscored), total=len(rows), **unscored[0])
        )
    if seen := {row["episode"] for row in rows if row.get("seen")}:
        said.append(
            f"The critic was trained on the tasks of {len(seen):,} of these episodes, so their "
            "scores do not show how well it judges new ones."
        )
    if any(row["at_chance"] for row in rows):
        said.append(AT_CHANCE)
    return said


def ranked_episodes(rows: Sequence[Row]) -> list[tuple[Row, list[Row]]]:
    """Each episode's most doubtful step and all its steps, the worst episode first."""

    def doubt(row: Row) -> float:
        return -1 if row["mistake"] is None else row["mistake"]

    steps = defaultdict(list)
    for row in rows:
        steps[row["episode"]].append(row)
    found = [(max(some, key=doubt), some) for some in steps.values()]
    return sorted(found, key=lambda one: -doubt(one[0]))


def review_page(
    title: str, rows: Sequence[Row], episodes: Mapping[int, Episode], threshold: float
) -> str:
    templates = Environment(
        loader=PackageLoader("act.reporting", "."), autoescape=True, undefined=StrictUndefined
    )
    ranked = ranked_episodes(rows)
    return templates.get_template("review.html").render(
        title=title,
        ranked=ranked[:_MOST_EPISODES],
        total=len(ranked),
        episodes=episodes,
        threshold=threshold,
        caveats=caveats(rows),
    )
