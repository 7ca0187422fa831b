"""The record of what a reranking agent weighed at each step."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

from act.agents.reranking.agent import RerankingAgent
from act.agents.reranking.decision import Options, choose
from act.data.records import Episode
from act.evaluation.offline import in_batches
from act.runtime.journal import UNKEPT


def decision_rows(
    agent: RerankingAgent, episodes: Sequence[Episode], live: bool
) -> Iterator[dict[str, Any]]:
    """From the agent's cache. A row at an expert's state has the `expert`'s action."""
    for episode, step, options in weigh_steps("Recording decisions", agent, episodes):
        taken = episode.steps[step]
        yield {
            "episode_id": episode.id,
            "step": step,
            "goal": episode.goal,
            "observation": taken.observation,
            "expert": None if live else taken.action,
            "action": choose(options.candidates, agent.alpha, agent.prior),
            **asdict(options),
        }


def weigh_steps(
    label: str, agent: RerankingAgent, episodes: Sequence[Episode]
) -> list[tuple[Episode, int, Options]]:
    def work(batch: list[tuple[Episode, int]]) -> list[Options]:
        return agent.weigh([episode.state(step) for episode, step in batch])

    steps = [(episode, step) for episode in episodes for step in episode.targets()]
    found = in_batches(label, steps, work, UNKEPT, lambda at: None, Options)
    return [(*at, options) for at, options in zip(steps, found, strict=True)]
