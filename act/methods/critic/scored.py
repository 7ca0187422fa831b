"""Trains the judges that score fixed answers and sample nothing."""

from collections.abc import Iterator

from act.judges.direct import DirectJudge
from act.judges.pointwise import PointwiseJudge
from act.methods.critic.settings import CriticSettings
from act.training.example import Example
from act.training.losses import judging_examples
from act.training.method import TrainContext, plan_labelled, plan_pairs
from act.training.mirroring import Mirroring
from act.training.stage import Stateless, Update


class PointwiseCritic(Stateless):
    def __init__(
        self, settings: CriticSettings, context: TrainContext, judge: PointwiseJudge
    ) -> None:
        self._context, self._judge = context, judge
        plan_pairs(settings, context, settings.judge)
        self._batches, self.steps = plan_labelled(settings, context)
        self.steps_per_epoch = self._batches.steps_per_epoch
        self._mirroring = Mirroring.of(context.data, settings.mirror, settings.seed)
        if self.steps > self.steps_per_epoch and not settings.mirror:
            context.learner.model.expect_repeats()

    def updates(self, step: int) -> Iterator[Update]:
        data, renderer = self._context.data, self._context.renderer
        places = self._batches.at(step)
        twins = self._mirroring.twins((episode for episode, _ in places), step)
        examples = []
        for (episode, index), (twin, exchange) in zip(places, twins, strict=True):
            labels = {exchange(a): is_right for a, is_right in data.labels(episode, index).items()}
            for action, is_right in labels.items():
                answers = self._judge.answers(renderer, twin.state(index), action, is_right)
                examples.append(Example(answers, self._judge.example_loss))
        yield Update(examples)


class DirectCritic(Stateless):
    def __init__(self, settings: CriticSettings, context: TrainContext, judge: DirectJudge) -> None:
        self._context, self._judge = context, judge
        self._batches, self.steps = plan_pairs(settings, context, settings.judge)
        self.steps_per_epoch = self._batches.steps_per_epoch
        self._mirroring = Mirroring.of(context.data, settings.mirror, settings.seed)
        if self.steps > self.steps_per_epoch and not settings.mirror:
            context.learner.model.expect_repeats()

    def updates(self, step: int) -> Iterator[Update]:
        cases = self._mirroring.pairs(self._batches.at(step), step)
        yield Update(judging_examples(self._judge, self._context.renderer, cases))
