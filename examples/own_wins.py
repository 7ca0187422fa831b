"""A method of one's own: play the training tasks, and imitate the episodes that were won."""

from collections.abc import Iterator
from statistics import fmean

from pydantic import PositiveInt

from act.extend import (
    Method,
    Stateless,
    TrainContext,
    TrainSettings,
    Update,
    plan_tasks,
    sft_examples,
)


class OwnWinsSettings(TrainSettings):
    max_reply_tokens: PositiveInt = 64
    simulators: PositiveInt = 8


class OwnWins(Stateless):
    def __init__(self, settings: OwnWinsSettings, context: TrainContext) -> None:
        self.settings, self.context = settings, context
        self.pool = context.simulators(settings.simulators)
        self.batches, self.steps = plan_tasks(settings, context, self.pool)

    def updates(self, step: int) -> Iterator[Update]:
        played = self.context.play(
            self.pool,
            self.batches.at(step),
            seed=f"{self.settings.seed}/{step}",
            max_tokens=self.settings.max_reply_tokens,
        )
        episodes = [trajectory.episode for trajectory in played]
        replies = [
            self.context.demonstration(episode.state(i), episode.steps[i].action)
            for episode in episodes
            if episode.success
            for i in episode.targets()
        ]
        wins = fmean(episode.success for episode in episodes)
        yield Update(sft_examples(replies), metrics={"reward": wins})


METHOD = Method(OwnWinsSettings, OwnWins, measures=("action", "live"))
