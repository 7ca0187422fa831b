"""Imitation: maximise the likelihood of the expert's action, averaged over reply tokens."""

from collections.abc import Iterator

from act.methods.method import Method, Stateless, Workbench, plan
from act.settings import TrainSettings
from act.training.example import Example
from act.training.losses import Nll
from act.training.stage import Update


class Imitation(Stateless):
    def __init__(self, settings: TrainSettings, bench: Workbench) -> None:
        self._prompter = bench.prompter
        episodes = bench.data.episodes_in("train")
        self._prompter.require_steps_fit(episodes)
        steps = ([(episode, i) for i in episode.targets()] for episode in episodes)
        self._batches, self.steps = plan(steps, settings, bench, "episodes")

    def updates(self, step: int) -> Iterator[Update]:
        replies = [
            self._prompter.demonstration(episode.state(i), episode.steps[i].action)
            for episode, i in self._batches.at(step)
        ]
        yield Update([Example((reply,), Nll(), len(reply.tokens)) for reply in replies])


METHOD = Method(TrainSettings, Imitation, measures=("action", "live"))
