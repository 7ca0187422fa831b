"""A method of one's own: play the training tasks, and imitate the episodes that were won."""

from collections.abc import Iterator, Sequence
from random import Random
from statistics import fmean

from pydantic import PositiveInt

from act.agents.rollout import collect_rollouts
from act.config.settings import TrainSettings
from act.data.records import State
from act.inference.protocol import SamplingParams
from act.prompts.messages import CLOSE
from act.training.losses import sft_examples
from act.training.method import Method, Stateless, TrainContext, plan_tasks
from act.training.stage import Update


class OwnWinsSettings(TrainSettings):
    max_reply_tokens: PositiveInt = 64
    simulators: PositiveInt = 8


class OwnWins(Stateless):
    def __init__(self, settings: OwnWinsSettings, context: TrainContext) -> None:
        context = context.reserving(settings.max_reply_tokens)
        self._settings, self._context = settings, context
        self._pool = context.simulators(settings.simulators, "own-wins")
        self._batches, self.steps = plan_tasks(settings, context, self._pool)

    def updates(self, step: int) -> Iterator[Update]:
        draws = Random(f"{self._settings.seed}/own-wins/{step}")

        def decide(states: Sequence[State]) -> list[tuple[str | None, None]]:
            tokens, seed = self._settings.max_reply_tokens, draws.getrandbits(63)
            sampling = SamplingParams(tokens, stop=CLOSE, seed=seed, live=True)
            drawn = self._context.policy.act(states, sampling, False)
            return [(action, None) for (action,) in drawn]

        played = [
            one for one, _ in collect_rollouts(decide, self._pool, self._batches.at(step), "train")
        ]
        replies = [
            self._context.renderer.demonstration(episode.state(i), episode.steps[i].action)
            for episode in played
            if episode.success
            for i in episode.targets()
        ]
        yield Update(
            sft_examples(replies),
            metrics={"reward": fmean(episode.success for episode in played)},
        )


METHOD = Method(OwnWinsSettings, OwnWins, measures=("action", "live"))
