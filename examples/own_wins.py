"""A method of one's own: play the training tasks, and imitate the episodes that were won."""

from collections.abc import Iterator, Sequence
from random import Random
from statistics import fmean

from pydantic import PositiveInt

from act.methods.method import Method, Stateless, Workbench, plan_tasks
from act.prompts import CLOSE
from act.records import State
from act.rollout import play_noted
from act.sampling.protocol import Sampling
from act.settings import TrainSettings
from act.training.losses import imitating
from act.training.stage import Update


class OwnWinsSettings(TrainSettings):
    max_reply_tokens: PositiveInt = 64
    simulators: PositiveInt = 8


class OwnWins(Stateless):
    def __init__(self, settings: OwnWinsSettings, bench: Workbench) -> None:
        self._settings, self._bench = settings, bench
        bench.prompter.reserve(settings.max_reply_tokens)
        self._pool = bench.simulators(settings.simulators, "own-wins")
        self._batches, self.steps = plan_tasks(settings, bench, self._pool)

    def updates(self, step: int) -> Iterator[Update]:
        draws = Random(f"{self._settings.seed}/own-wins/{step}")

        def decide(states: Sequence[State]) -> list[tuple[str | None, None]]:
            tokens, seed = self._settings.max_reply_tokens, draws.getrandbits(63)
            sampling = Sampling(tokens, stop=CLOSE, seed=seed, live=True)
            drawn = self._bench.policy.act(states, sampling, False)
            return [(action, None) for (action,) in drawn]

        played = [one for one, _ in play_noted(decide, self._pool, self._batches.at(step), "train")]
        replies = [
            self._bench.prompter.demonstration(episode.state(i), episode.steps[i].action)
            for episode in played
            if episode.success
            for i in episode.targets()
        ]
        yield Update(
            imitating(replies),
            metrics={"reward": fmean(episode.success for episode in played)},
        )


METHOD = Method(OwnWinsSettings, OwnWins, measures=("action", "live"))
