"""A reviewed log as one HTML page, with no script and nothing to fetch."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from act.data.records import Episode

Row = Mapping[str, Any]

_MOST_EPISODES = 200


def ranked_episodes(rows: Sequence[Row]) -> list[tuple[Row, list[Row]]]:
    """Each episode's most doubtful step and all its steps, the worst episode first."""
    steps = defaultdict(list)
    for row in rows:
        steps[row["episode"]].append(row)
    found = [(max(some, key=lambda row: row["mistake"]), some) for some in steps.values()]
    return sorted(found, key=lambda one: -one[0]["mistake"])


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
    )
