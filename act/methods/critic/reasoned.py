"""The paper's judge, which thinks and then chooses, trained by GRPO."""

import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

from act.data.records import Pair, State
from act.inference.protocol import Sample, SamplingParams
from act.judges.reasoned import ReasonedJudge
from act.methods.critic.settings import CriticSettings
from act.methods.critic.warm_start import WarmStart
from act.models.tree import Continuation, Tokens
from act.prompts.messages import both_orders
from act.runtime.console import notice
from act.training.example import Example
from act.training.grpo import Grpo
from act.training.losses import NllLoss
from act.training.method import TrainContext, plan_pairs
from act.training.mirroring import Mirroring
from act.training.refinement import Case, Refiner
from act.training.schedule import learning_rate
from act.training.stage import Update

_WARMUP_THOUGHT = "One of them serves the task better."
_WARMUP_STEPS = 8
_WELL_FORMED_ENOUGH = 0.75


class ReasonedCritic:
    """Trains a judge by GRPO. Any supervised steps come first, and add to the steps asked for."""

    def __init__(
        self, settings: CriticSettings, context: TrainContext, judge: ReasonedJudge
    ) -> None:
        grpo = Grpo(settings, context)
        context = grpo.context
        self._settings, self._context, self._judge = settings, context, judge
        self._read = context.renderer.read_reasoned
        self._refiner = Refiner(settings, grpo)
        self._batches, self._grpo_steps = plan_pairs(settings, context, settings.judge)
        self._mirroring = Mirroring.of(context.data, settings.mirror, settings.seed)
        self._warm = None
        if settings.rationales != "none":
            self._warm = WarmStart(settings, context, judge, self._mirroring)
        self.explains_first = settings.rationales == "teacher"
        given = self._warm.steps if self._warm else settings.format_steps
        self._format_steps = 0
        self.load_state_dict({"format_steps": self._needed_warmup() if given is None else given})

    def state_dict(self) -> dict[str, Any]:
        return {"format_steps": self._format_steps}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._format_steps = state["format_steps"]
        self.steps = self._format_steps + self._grpo_steps

    def updates(self, step: int) -> Iterator[Update]:
        settings, later = self._settings, step - self._format_steps
        if self._warm is None and later < 0:
            yield Update(self._warmup(self._batches.at(step)), metrics={"format_warmup": 1})
        elif self._warm is None:
            yield self._grpo_update(later)
        elif later < 0:
            yield self._warm.update(step)
        else:
            peak = settings.learning_rate, settings.warmup_steps
            rate = learning_rate(later, self._grpo_steps, *peak)
            yield replace(self._grpo_update(later), learning_rate=rate)

    def _warmup(self, pairs: Sequence[Pair]) -> list[Example]:
        """Returns examples that teach the reply's format, and do not show which action is right."""
        examples = []
        for pair in pairs:
            for order in both_orders(pair):
                prompt = self._prompt(pair, order)
                for answer in order:
                    reply = self._context.renderer.reasoned_answer(_WARMUP_THOUGHT, answer)
                    examples.append(Example((Continuation(prompt, reply),), NllLoss(), len(reply)))
        return examples

    def _needed_warmup(self) -> int:
        trial = self._refiner.first_tries(*self._cases(self._batches.at(0)[:4], step=0))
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
        return self._refiner.update(*self._refiner.groups(cases, sampling))

    def _cases(self, pairs: Sequence[Pair], step: int) -> tuple[list[Case], SamplingParams]:
        draws = random.Random(f"{self._settings.seed}/judge/{step}")
        cases = [
            self._case(state, pair, draws.choice(both_orders(pair)))
            for state, pair in self._mirroring.pairs(pairs, self._format_steps + step)
        ]
        return cases, self._settings.sampling(draws)

    def _case(self, state: State, pair: Pair, order: tuple[str, str]) -> Case:
        def action(sample: Sample) -> str | None:
            return self._read(sample.text)

        def rewards(group: Sequence[Sample]) -> list[float | None]:
            return [self._judge.reward(action(sample), pair, state) for sample in group]

        about = {"episode_id": pair.episode_id, "step": pair.step, "expert": pair.expert}
        request = self._judge.ask(*order)
        return Case(state, request, self._judge.thinks, pair.expert, rewards, about, action=action)

    def _prompt(self, pair: Pair, order: tuple[str, str]) -> Tokens:
        return self._judge.prompt(self._context.renderer, self._context.data.state(pair), order)
