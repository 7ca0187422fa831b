"""What evaluation adds for an agent that weighs candidates: its α, and a record of each step."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from statistics import fmean
from typing import Any

from act.agents.reranking.agent import ChoosingAgent
from act.agents.reranking.decision import Options, choose
from act.config.evaluation import EvalSettings
from act.data.pairs import PairSet
from act.data.records import Episode, normalise
from act.errors import InputError
from act.evaluation.offline import in_batches
from act.runtime.console import notice
from act.runtime.journal import UNKEPT


def choose_alpha(agent: ChoosingAgent, settings: EvalSettings, data: PairSet) -> float:
    """The one with the best next-action accuracy on `dev`, and of equals the smallest."""
    if len(settings.alphas) == 1:
        return settings.alphas[0]
    episodes = data.episodes_in("dev")[: settings.dev_episodes]
    if not episodes:
        raise InputError(f"{data.folder} has no dev split to choose α on. Use --set alpha=1.")
    weighed = [
        (normalise(episode.steps[step].action), options.candidates)
        for episode, step, options in _weighed("Choosing α on dev", agent, episodes)
    ]
    accuracy = {
        alpha: fmean(normalise(choose(found, alpha) or "") == expert for expert, found in weighed)
        for alpha in sorted(settings.alphas)
    }
    best = max(accuracy, key=accuracy.__getitem__)
    tried = ", ".join(f"{alpha:g}: {value:.3f}" for alpha, value in accuracy.items())
    notice(f"α is {best:g}, by accuracy on {len(weighed)} dev states ({tried}).")
    return best


def decision_rows(
    agent: ChoosingAgent, episodes: Sequence[Episode], live: bool
) -> Iterator[dict[str, Any]]:
    """From the agent's cache. A row at an expert's state has the `expert`'s action."""
    for episode, step, options in _weighed("Recording decisions", agent, episodes):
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


def _weighed(
    label: str, agent: ChoosingAgent, episodes: Sequence[Episode]
) -> list[tuple[Episode, int, Options]]:
    def work(batch: list[tuple[Episode, int]]) -> list[Options]:
        return agent.weigh([episode.state(step) for episode, step in batch])

    steps = [(episode, step) for episode in episodes for step in episode.targets()]
    found = in_batches(label, steps, work, UNKEPT, lambda at: None, Options)
    return [(*at, options) for at, options in zip(steps, found, strict=True)]
