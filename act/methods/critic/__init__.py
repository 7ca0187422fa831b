"""The critic stage: reward the model for picking the expert's action over an alternative.

`reasoned` is the paper's GRPO, with two additions: a supervised start, and the order of the
candidates drawn anew at each visit. `direct` is not in the paper: it takes the exact gradient of
the expected reward, with no sampling and no reasoning. `pointwise` is a binary classifier of single
actions.
"""

from collections.abc import Iterator
from typing import cast

from act.data.pairs import PairSet
from act.methods.critic.reasoned import ReasonedCritic
from act.methods.critic.scored import DirectCritic, PointwiseCritic, approvals
from act.methods.critic.settings import CriticSettings
from act.models.tree import Continuation
from act.prompts.messages import both_orders
from act.prompts.renderer import Renderer
from act.training.method import Method, Shown, TrainContext
from act.training.stage import Stage


def _build(settings: CriticSettings, context: TrainContext) -> Stage:
    kinds = {"direct": DirectCritic, "pointwise": PointwiseCritic, "reasoned": ReasonedCritic}
    return cast(Stage, kinds[settings.judge](settings, context))


def _preview(settings: CriticSettings, data: PairSet, renderer: Renderer) -> Iterator[Shown]:
    if settings.judge == "pointwise":
        for episode in data.episodes_in("train"):
            for step in range(len(episode.steps)):
                answers = approvals(renderer, episode.state(step), data.labels(episode, step))
                yield from ((episode.id, step, right) for right, _ in answers)
        return
    for pair in data.pairs_in("train"):
        state = data.state(pair)
        if settings.judge == "direct":
            shown = renderer.verdicts(state, pair)
        else:
            prompts = (renderer.judging(state, order, "reasoned") for order in both_orders(pair))
            shown = tuple(Continuation(prompt, ()) for prompt in prompts)
        yield from ((pair.episode_id, pair.step, one) for one in shown)


METHOD = Method(CriticSettings, _build, measures=("judgment",), preview=_preview)
