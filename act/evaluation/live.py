"""Success and score on live episodes."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from act.agents.policy import Agent
from act.agents.rollout import ENVIRONMENT_FAILURE, play_all
from act.data.records import Episode, Split
from act.envs.pool import open_pool
from act.errors import InputError, SimulatorError
from act.evaluation.summary import Outcome
from act.runtime.console import notice
from act.runtime.journal import UNKEPT, Journal


def play_split(
    agent: Agent,
    env: str,
    options: Mapping[str, Any],
    split: Split,
    count: int,
    simulators: int | None,
    journal: Journal = UNKEPT,
) -> list[Episode]:
    """Plays the split's first `count` tasks, whether or not the expert solved them."""
    with open_pool(env, options, simulators, most=count) as pool:
        tasks = pool.envs[0].tasks(split)[:count]
        if not tasks:
            raise InputError(f"{env} has no {split} tasks. Evaluate another split.")
        if len(tasks) < count:
            notice(f"{env} has only {len(tasks)} {split} tasks, of the {count} asked for.")
        played = play_all(agent, pool, tasks, split, journal)
    endings = Counter(episode.end_reason for episode in played)
    notice("Episodes ended by: " + ", ".join(f"{k} {n}" for k, n in endings.most_common()) + ".")
    if silent := sum(not step.action for one in played for step in one.steps):
        notice(f"{silent} replies named no action, and each cost a step.")
    if endings[ENVIRONMENT_FAILURE] == len(tasks):
        raise SimulatorError(f"{env} failed in every episode, so nothing was measured.")
    return played


def live_outcomes(episodes: Sequence[Episode]) -> Iterator[Outcome]:
    """An episode that the simulator broke is left out: it is no failure of the agent."""
    for episode in episodes:
        if episode.end_reason != ENVIRONMENT_FAILURE:
            yield Outcome("success", episode.id, episode.task, float(episode.success))
            yield Outcome("score", episode.id, episode.task, episode.score)
