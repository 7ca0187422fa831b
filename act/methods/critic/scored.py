"""The judges that score their answers, and sample nothing."""

from collections.abc import Iterator

from act.data.pairs import PairSet
from act.data.records import Episode
from act.methods.critic.settings import CriticSettings
from act.models.tree import Continuation
from act.prompts.renderer import Renderer
from act.training.example import Example
from act.training.losses import LogisticLoss, judging_examples
from act.training.method import TrainContext, plan_labelled, plan_pairs
from act.training.stage import Stateless, Update


class PointwiseCritic(Stateless):
    def __init__(self, settings: CriticSettings, context: TrainContext) -> None:
        self._context = context
        plan_pairs(settings, context, "pointwise")
        self._batches, self.steps = plan_labelled(settings, context)
        self.steps_per_epoch = self._batches.steps_per_epoch
        if self.steps > self.steps_per_epoch:
            context.learner.model.expect_repeats()

    def updates(self, step: int) -> Iterator[Update]:
        data, renderer = self._context.data, self._context.renderer
        answers = (one for at in self._batches.at(step) for one in approvals(data, renderer, *at))
        yield Update([Example(both, LogisticLoss()) for both in answers])


def approvals(
    data: PairSet, renderer: Renderer, episode: Episode, step: int
) -> Iterator[tuple[Continuation, Continuation]]:
    """The right answer and the wrong one, about each labelled action of a state."""
    for action, right in data.labels(episode, step).items():
        yes, no = renderer.approval(episode.state(step), action)
        yield (yes, no) if right else (no, yes)


class DirectCritic(Stateless):
    def __init__(self, settings: CriticSettings, context: TrainContext) -> None:
        self._context = context
        self._batches, self.steps = plan_pairs(settings, context, "direct")
        self.steps_per_epoch = self._batches.steps_per_epoch
        if self.steps > self.steps_per_epoch:
            context.learner.model.expect_repeats()

    def updates(self, step: int) -> Iterator[Update]:
        data, renderer = self._context.data, self._context.renderer
        verdicts = (renderer.verdicts(data.state(pair), pair) for pair in self._batches.at(step))
        yield Update(judging_examples(verdicts, 1))
