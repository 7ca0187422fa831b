"""The judges that score their answers, and sample nothing."""

from collections.abc import Iterator, Mapping
from itertools import starmap

from act.data.records import State
from act.methods.critic.settings import CriticSettings
from act.models.tree import Continuation
from act.prompts.renderer import Renderer
from act.training.example import Example
from act.training.losses import LogisticLoss, judging_examples
from act.training.method import TrainContext, plan_labelled, plan_pairs
from act.training.mirroring import Mirroring
from act.training.stage import Stateless, Update


class PointwiseCritic(Stateless):
    def __init__(self, settings: CriticSettings, context: TrainContext) -> None:
        self._context = context
        plan_pairs(settings, context, "pointwise")
        self._batches, self.steps = plan_labelled(settings, context)
        self.steps_per_epoch = self._batches.steps_per_epoch
        self._mirroring = Mirroring.of(context.data, settings.mirror, settings.seed)
        if self.steps > self.steps_per_epoch and not settings.mirror:
            context.learner.model.expect_repeats()

    def updates(self, step: int) -> Iterator[Update]:
        data, renderer = self._context.data, self._context.renderer
        places = self._batches.at(step)
        twins = self._mirroring.twins((episode for episode, _ in places), step)
        answers: list[tuple[Continuation, Continuation]] = []
        for (episode, index), (twin, exchange) in zip(places, twins, strict=True):
            labels = {exchange(one): right for one, right in data.labels(episode, index).items()}
            answers += approvals(renderer, twin.state(index), labels)
        yield Update([Example(both, LogisticLoss()) for both in answers])


def approvals(
    renderer: Renderer, state: State, labels: Mapping[str, bool]
) -> Iterator[tuple[Continuation, Continuation]]:
    """The right answer and the wrong one, about each labelled action of a state."""
    for action, right in labels.items():
        yes, no = renderer.approval(state, action)
        yield (yes, no) if right else (no, yes)


class DirectCritic(Stateless):
    def __init__(self, settings: CriticSettings, context: TrainContext) -> None:
        self._context = context
        self._batches, self.steps = plan_pairs(settings, context, "direct")
        self.steps_per_epoch = self._batches.steps_per_epoch
        self._mirroring = Mirroring.of(context.data, settings.mirror, settings.seed)
        if self.steps > self.steps_per_epoch and not settings.mirror:
            context.learner.model.expect_repeats()

    def updates(self, step: int) -> Iterator[Update]:
        cases = self._mirroring.pairs(self._batches.at(step), step)
        yield Update(judging_examples(starmap(self._context.renderer.verdicts, cases), 1))
