"""A control: DPO on the critic's pairs, as replies to the action prompt."""

from collections.abc import Iterator
from typing import Any

from pydantic import PositiveFloat

from act.methods.method import Method, Stateless, Workbench, plan_pairs
from act.settings import TrainSettings
from act.training.example import Example
from act.training.losses import Preference
from act.training.stage import Update


class DpoSettings(TrainSettings):
    dpo_beta: PositiveFloat = 0.1

    def _defaults(self, small: bool) -> dict[str, Any]:
        return super()._defaults(small) | {"learning_rate": 1e-4 if small else 1e-5}


class Dpo(Stateless):
    def __init__(self, settings: DpoSettings, bench: Workbench) -> None:
        self._beta, self._bench = settings.dpo_beta, bench
        bench.prompter.require_steps_fit(bench.data.episodes_in("train"))
        self._batches, self.steps = plan_pairs(settings, bench)
        bench.learner.fix_reference()

    def updates(self, step: int) -> Iterator[Update]:
        replies = [
            self._bench.prompter.demonstration(self._bench.data.state(pair), action)
            for pair in self._batches.at(step)
            for action in (pair.expert, pair.alternative)
        ]
        before = [scores.sum() for scores in self._bench.learner.score_reference(replies)]
        yield Update(
            [
                Example(
                    tuple(replies[i : i + 2]), Preference(before[i] - before[i + 1], self._beta)
                )
                for i in range(0, len(replies), 2)
            ]
        )


METHOD = Method(DpoSettings, Dpo, measures=("action", "live"))
