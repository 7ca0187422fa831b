"""A control: supervised training on the choice, under the direct judge's prompt in both orders."""

from collections.abc import Iterator

from act.methods.method import Method, Stateless, Workbench, plan_pairs
from act.settings import TrainSettings
from act.training.example import Example
from act.training.losses import Nll
from act.training.stage import Update


class Choice(Stateless):
    def __init__(self, settings: TrainSettings, bench: Workbench) -> None:
        self._bench = bench
        self._batches, self.steps = plan_pairs(settings, bench, "direct")

    def updates(self, step: int) -> Iterator[Update]:
        data, prompter = self._bench.data, self._bench.prompter
        right = (prompter.verdicts(data.state(pair), pair)[::2] for pair in self._batches.at(step))
        yield Update([Example(both, Nll(), len(both[0].tokens)) for both in right])


METHOD = Method(TrainSettings, Choice, measures=("judgment",))
