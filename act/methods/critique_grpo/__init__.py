"""Critique-GRPO (arXiv 2506.03106) on single-turn tasks. With `critique=none` it is plain GRPO.

It follows the paper, and not its code, except that a refinement's ratio is not clipped: a clip
would take the gradient from every unlikely token of a refinement with a negative advantage.
"""

import random
from collections.abc import Iterator, Sequence
from typing import Any, Literal

from pydantic import Field

from act.config.settings import CheckSettings
from act.config.stages import WithoutStates
from act.data.chats import turns
from act.data.folders import QUESTIONS
from act.data.questions.question import Question
from act.inference.protocol import Sample
from act.training.grpo import Grpo
from act.training.method import Method, TrainContext, plan_questions
from act.training.refinement import Case, RefinementSettings, Refiner
from act.training.stage import Stateless, Update


class CritiqueGrpoSettings(WithoutStates, RefinementSettings, CheckSettings):
    samples_per_prompt: int = Field(7, ge=2, le=4096)
    critique: Literal["none", "indicative", "answer", "steps"] = "answer"
    standardise: bool = False
    """Divides each advantage by its group's standard deviation."""

    def _defaults(self, small: bool) -> dict[str, Any]:
        size = {"episodes_per_step": 4, "max_reply_tokens": 256} if small else {}
        return super()._defaults(small) | {"episodes_per_step": 128} | size


class CritiqueGrpo(Stateless):
    def __init__(self, settings: CritiqueGrpoSettings, context: TrainContext) -> None:
        grpo = Grpo(settings, context)
        context = grpo.context
        self._settings, self._context, data = settings, context, context.questions
        self._batches, self.steps = plan_questions(settings, context)
        chats = (turns(question.asked(data.checker)) for question in data.questions_in("train"))
        context.policy.require_chats_fit(chats, think=True)
        self._checker, self._refiner = context.checker(settings), Refiner(settings, grpo)

    def updates(self, step: int) -> Iterator[Update]:
        settings = self._settings
        sampling = settings.sampling(random.Random(f"{settings.seed}/answer/{step}"))
        cases = [self._case(question) for question in self._batches.at(step)]
        groups, counts = self._refiner.groups(cases, sampling)
        counts["checker_failures"] = sum(r is None for group in groups for r in group.built_in)
        yield self._refiner.update(groups, counts, settings.standardise, by_token=True)

    def _case(self, question: Question) -> Case:
        checker = self._context.questions.checker
        opening = "<think>" if self._context.renderer.chat.opens_thought else ""

        def rewards(group: Sequence[Sample]) -> list[float | None]:
            return self._checker.scores([(question, opening + sample.text) for sample in group])

        asked, about = question.asked(checker), {"answer": question.answer}
        solution = question.reply(checker)
        return Case(None, asked, True, question.answer, rewards, about, solution, question)


METHOD = Method(CritiqueGrpoSettings, CritiqueGrpo, kinds=(QUESTIONS,))
