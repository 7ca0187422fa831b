"""Ranks a log's steps by the probability that each is a mistake."""

from collections.abc import Mapping
from heapq import nlargest
from pathlib import Path
from typing import Any

from pydantic import Field, NonNegativeInt

from act.agents.critic import Critic, CriticSettings
from act.agents.policy import PolicyAgent
from act.config import validate
from act.config.settings import ModelName
from act.data.records import Episode
from act.data.results import Results
from act.data.runs import Run, kind_of
from act.errors import InputError
from act.reporting.review import review_page
from act.runtime.console import notice, printable, progress
from act.runtime.files import write_whole
from act_data_builders import PairSettings
from act_data_builders.logs.whole import every_episode

_FOR_THE_LOG = {"reader", "messages_field", "tools", "role_values", "skip_broken"}
_FOR_THE_LOG |= {"max_line_bytes", "max_file_bytes"}


class ReviewSettings(CriticSettings):
    false_alarm_rate: float = Field(0.05, ge=0, lt=1)
    """A step is flagged above the score that this share of dev's right actions exceed."""
    suggestions: NonNegativeInt = 20
    """How many of the most doubtful steps get the action that the policy would have taken."""
    policy: ModelName | None = None
    """Who suggests them. Unset, it is the run that the critic began from, or else the critic."""


def review_log(
    log: str | Path,
    critic: str | Path,
    *,
    settings: Mapping[str, Any] | None = None,
    out: str | Path | None = None,
) -> Results:
    """A row for each action of the log, in its order. `out` is an HTML page to write.

    `settings` may also hold those of `build_pairs` that say how a log is read.
    """
    given = dict(settings or {})
    reading = {key: given.pop(key) for key in _FOR_THE_LOG & given.keys()}
    chosen = validate(ReviewSettings, given, "review")
    if out is not None and Path(out).suffix.lower() != ".html":
        raise InputError(f"The review is a page. End {out} in .html, or use --json.")
    episodes = every_episode(validate(PairSettings, reading | {"sources": [log]}, "review"))
    own = {key: value for key, value in given.items() if key in CriticSettings.model_fields}
    rows = Results()
    with Critic.load(critic, settings=own) as judge:
        threshold = judge.threshold(chosen.false_alarm_rate)
        with progress("Reviewing episodes", len(episodes)) as advance:
            for number, episode in episodes.items():
                steps = [i for i, step in enumerate(episode.steps) if step.action]
                cases = [(episode.state(i), episode.steps[i].action) for i in steps]
                try:
                    chances = judge.mistakes(cases) if cases else []
                except InputError as error:
                    raise InputError(f"In episode {number} of {log}: {error}") from None
                rows += [
                    {"episode": number, "step": i, "action": action, "mistake": chance}
                    | {"flagged": chance > threshold, "suggestion": None}
                    for i, (_, action), chance in zip(steps, cases, chances, strict=True)
                ]
                advance()
    _suggest(rows, episodes, critic, chosen)
    notice(
        f"Flagged {sum(row['flagged'] for row in rows):,} of {len(rows):,} steps: those above "
        f"{threshold:.3f}, as at most {chosen.false_alarm_rate:.0%} of dev's right actions are."
    )
    if out is not None:
        Path(out).parent.mkdir(parents=True, exist_ok=True)
        write_whole(Path(out), printable(review_page(Path(log).name, rows, episodes, threshold)))
    return rows


def _suggest(
    rows: Results, episodes: Mapping[int, Episode], critic: str | Path, settings: ReviewSettings
) -> None:
    if not (worst := nlargest(settings.suggestions, rows, key=lambda row: row["mistake"])):
        return
    parent = Run.open(Path(critic)).parent
    policy = settings.policy or (parent if parent and kind_of(parent) == "run" else critic)
    loading = settings.model_dump(
        include={"device", "dtype", "max_prompt_tokens"}, exclude_unset=True
    )
    with PolicyAgent.open(str(policy), loading) as agent:
        actions = agent.act([episodes[row["episode"]].state(row["step"]) for row in worst])
    for row, action in zip(worst, actions, strict=True):
        row["suggestion"] = action
