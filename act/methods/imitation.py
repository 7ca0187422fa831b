"""Imitation: maximise the likelihood of the expert's action, averaged over reply tokens."""

from collections.abc import Iterator, Mapping
from typing import Any, Self

from pydantic import PositiveInt, model_validator

from act.config.settings import TrainSettings, ValidationSettings
from act.runtime.console import notice
from act.training.example import Example
from act.training.losses import sft_examples
from act.training.method import Method, TrainContext, plan_states
from act.training.stage import Update

_FEW_STEPS = 100


class ImitationSettings(TrainSettings, ValidationSettings):
    tokens: PositiveInt | None = None
    """Trains until this many tokens have been computed, in place of `steps`."""

    @model_validator(mode="after")
    def _one_length(self) -> Self:
        if self.tokens and self.steps:
            raise ValueError("steps and tokens both set the run's length. Give one of them")
        return self

    def _defaults(self, small: bool) -> dict[str, Any]:
        # A small model has little to go on but its updates, so it gets as many as the data gives.
        own = {"episodes_per_step": 1, "learning_rate": 7e-4} if small else {}
        return super()._defaults(small) | own


class Imitation:
    def __init__(self, settings: ImitationSettings, context: TrainContext) -> None:
        self._renderer = context.renderer
        self._batches, self.steps = plan_states(settings, context)
        if settings.tokens:
            self.steps = spent = 0
            while spent < settings.tokens:
                spent += context.learner.cost(self._examples(self.steps))
                self.steps += 1
            self._renderer.counts.clear()
        if self.steps > self._batches.steps_per_epoch:
            context.learner.model.expect_repeats()
        if self.steps < _FEW_STEPS and not (settings.steps or settings.tokens):
            notice(
                f"This run has only {self.steps} updates, and an agent usually needs several "
                "hundred. Add episodes, or raise epochs."
            )

    def state_dict(self) -> dict[str, Any]:
        """What `tokens` comes to depends on the micro-batches, which may change on resuming."""
        return {"steps": self.steps}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.steps = state["steps"]

    def updates(self, step: int) -> Iterator[Update]:
        yield Update(self._examples(step))

    def _examples(self, step: int) -> list[Example]:
        replies = [
            self._renderer.demonstration(episode.state(i), episode.steps[i].action)
            for episode, i in self._batches.at(step)
        ]
        return sft_examples(replies)


METHOD = Method(ImitationSettings, Imitation, measures=("action", "live"))
