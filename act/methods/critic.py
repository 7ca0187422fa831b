"""The critic stage: reward the model for picking the expert's action over an alternative.

`reasoned` is the paper's GRPO, with two additions: a format warm-up for a model that cannot yet
keep the tags, and the order of the candidates drawn anew at each visit. `direct` is not in the
paper: it takes the exact gradient of the expected reward, with no sampling and no reasoning.
"""

import random
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any, Self

from pydantic import Field, NonNegativeInt, model_validator

from act.config.settings import TrainSettings
from act.data.pairs import PairSet
from act.data.records import Pair
from act.inference.protocol import Sample, SamplingParams
from act.models.tree import Continuation, Tokens
from act.prompts.messages import Judge, both_orders, question_about
from act.prompts.renderer import Renderer
from act.rewards.actions import judgment_reward
from act.runtime.console import notice
from act.training.example import Example
from act.training.group_sampler import Case, GroupSampler
from act.training.losses import ExpectedReward, NllLoss
from act.training.method import Method, Shown, TrainContext, plan_pairs
from act.training.on_policy import SampledSettings, grpo_update, prepare
from act.training.stage import Stage, Stateless, Update

_WARMUP_THOUGHT = "One of them serves the task better."
_WARMUP_STEPS = 8
_WELL_FORMED_ENOUGH = 0.75


class CriticSettings(SampledSettings):
    judge: Judge = "reasoned"
    """`reasoned` samples a thought and a choice. `direct` scores both choices, and samples
    nothing."""
    format_steps: NonNegativeInt | None = Field(None, le=1_000_000)
    """Supervised steps that teach the reply format first. Unset, there are 8 if needed."""

    @model_validator(mode="after")
    def _direct_samples_nothing(self) -> Self:
        if self.judge == "direct":
            shared = {"judge", *TrainSettings.model_fields}
            sampling = [name for name in CriticSettings.model_fields if name not in shared]
            self.require_defaults(sampling, "on the direct judge. Add --judge reasoned")
        return self

    def _defaults(self, small: bool) -> dict[str, Any]:
        if self.judge == "direct":
            return TrainSettings._defaults(self, small)
        return super()._defaults(small)


class DirectCritic(Stateless):
    def __init__(self, settings: CriticSettings, context: TrainContext) -> None:
        self._context = context
        self._batches, self.steps = plan_pairs(settings, context, "direct")
        if self.steps > self._batches.steps_per_epoch:
            context.learner.model.expect_repeats()

    def updates(self, step: int) -> Iterator[Update]:
        data, renderer = self._context.data, self._context.renderer
        verdicts = (renderer.verdicts(data.state(pair), pair) for pair in self._batches.at(step))
        yield Update([Example(answers, ExpectedReward()) for answers in verdicts])


class ReasonedCritic:
    """`format_steps` of supervised warm-up come first, and add to the steps asked for."""

    def __init__(self, settings: CriticSettings, context: TrainContext) -> None:
        context = prepare(settings, context)
        self._settings, self._context = settings, context
        self._read = context.renderer.read_reasoned
        self._groups = GroupSampler(settings, context)
        self._batches, self._grpo_steps = plan_pairs(settings, context, "reasoned")
        given = settings.format_steps
        self.load_state_dict({"format_steps": self._needed_warmup() if given is None else given})

    def state_dict(self) -> dict[str, Any]:
        return {"format_steps": self._format_steps}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._format_steps: int = state["format_steps"]
        self.steps = self._format_steps + self._grpo_steps

    def updates(self, step: int) -> Iterator[Update]:
        if step < self._format_steps:
            yield Update(self._warmup(self._batches.at(step)), metrics={"format_warmup": 1})
        else:
            yield self._grpo_update(step - self._format_steps)

    def _warmup(self, pairs: Sequence[Pair]) -> list[Example]:
        """Each candidate is the answer equally often in each place, so no label leaks."""
        examples = []
        for pair in pairs:
            for order in both_orders(pair):
                prompt = self._prompt(pair, order)
                for answer in order:
                    reply = self._context.renderer.reasoned_answer(_WARMUP_THOUGHT, answer)
                    examples.append(Example((Continuation(prompt, reply),), NllLoss(), len(reply)))
        return examples

    def _needed_warmup(self) -> int:
        trial = self._groups.first(*self._cases(self._batches.at(0)[:4], step=0))
        groups = [group.samples for group in trial]
        formed = [self._read(sample.text) is not None for group in groups for sample in group]
        if fmean(formed) >= _WELL_FORMED_ENOUGH:
            return 0
        cut = sum(sample.truncated for group in groups for sample in group)
        notice(
            f"Only {sum(formed)} of {len(formed)} trial replies name an action in tags ({cut} hit "
            f"max_reply_tokens), so {_WARMUP_STEPS} steps of format warm-up come first. "
            "--set format_steps=0 leaves them out."
        )
        return _WARMUP_STEPS

    def _grpo_update(self, step: int) -> Update:
        cases, sampling = self._cases(self._batches.at(step), step)
        return grpo_update(self._settings, self._context, *self._groups.groups(cases, sampling))

    def _cases(self, pairs: Sequence[Pair], step: int) -> tuple[list[Case], SamplingParams]:
        draws = random.Random(f"{self._settings.seed}/judge/{step}")
        cases = [self._case(pair, draws.choice(both_orders(pair))) for pair in pairs]
        return cases, self._settings.sampling(draws)

    def _case(self, pair: Pair, order: tuple[str, str]) -> Case:
        state = self._context.data.state(pair)

        def action(sample: Sample) -> str | None:
            return self._read(sample.text)

        def rewards(group: Sequence[Sample]) -> list[float | None]:
            return [judgment_reward(action(sample), pair, state) for sample in group]

        about = {"episode_id": pair.episode_id, "step": pair.step, "expert": pair.expert}
        request = question_about(order, "reasoned")
        return Case(state, request, True, pair.expert, rewards, about, action=action)

    def _prompt(self, pair: Pair, order: tuple[str, str]) -> Tokens:
        return self._context.renderer.judging(self._context.data.state(pair), order, "reasoned")


def _build(settings: CriticSettings, context: TrainContext) -> Stage:
    if settings.judge == "direct":
        return DirectCritic(settings, context)
    return ReasonedCritic(settings, context)


def _preview(settings: CriticSettings, data: PairSet, renderer: Renderer) -> Iterator[Shown]:
    for pair in data.pairs_in("train"):
        state = data.state(pair)
        if settings.judge == "direct":
            shown = renderer.verdicts(state, pair)
        else:
            prompts = (renderer.judging(state, order, "reasoned") for order in both_orders(pair))
            shown = tuple(Continuation(prompt, ()) for prompt in prompts)
        yield from ((pair.episode_id, pair.step, one) for one in shown)


METHOD = Method(CriticSettings, _build, measures=("judgment",), preview=_preview)
