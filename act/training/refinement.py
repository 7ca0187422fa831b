"""GRPO as the built-in stages run it, with Critique-GRPO's refinement and a user's own reward.

When every reply of a group fails, each is critiqued and tried again, and the best of those second
tries joins the group (arXiv 2506.03106). This is not in `act.methods.critique_grpo`, because the
`critic` and `action-rl` stages take the `critique` setting too.
"""

import math
import random
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

from pydantic import PositiveFloat, model_validator
from torch import Tensor

from act.config.settings import ModelName
from act.data.chats import after_thought, paragraphs, turns
from act.data.questions.question import Question
from act.data.records import State
from act.errors import InputError
from act.inference.protocol import Sample, SamplingParams
from act.models.tree import Continuation, Tokens
from act.rewards.actions import CORRECT, MALFORMED
from act.rewards.custom import Completion, load_reward
from act.training.example import Example
from act.training.grpo import Group, Grpo, GrpoSettings, group_advantages
from act.training.stage import Update, mean

_TEMPLATES = {"indicative": "That is wrong.", "answer": "That is wrong. The right answer is: {}"}
_EARLIER = "An earlier reply was:\n{}"
_AGAIN = "Answer again, as if for the first time."
_REVIEW = (
    "The right answer is:\n{}\n\nDo not answer yourself. Go through the earlier reply step by "
    'step, and say where it goes astray. End with "Verdict: correct" or "Verdict: wrong".'
)
_REVIEW_TEMPERATURE, _REVIEW_TRIES = 0.7, 3
_COUNTED = ("failed_groups", "rescued_groups", "unusable_critiques", "critiques_too_long")


class RefinementSettings(GrpoSettings):
    critique: Literal["none", "indicative", "answer", "steps"] = "none"
    """What a group in which every reply failed is told before it tries again."""
    teacher: ModelName | None = None
    """The model, run or endpoint that writes `steps` critiques, or a judge's rationales. Unset, it
    is the policy."""
    shaping_gamma: PositiveFloat = 0.1
    """The token probability at which a refinement's gradient is largest."""
    reward: str | None = None
    """Your own reward, as `package.module:function`."""

    @property
    def asks_teacher(self) -> bool:
        return self.critique == "steps"

    @model_validator(mode="after")
    def _teacher_has_work(self) -> Self:
        if self.teacher and not self.asks_teacher:
            raise ValueError("a teacher writes the `steps` kind. Add --set critique=steps")
        return self


@dataclass(frozen=True)
class ShapedLoss:
    """A refinement's loss: -mean A p / (p + γ), where p is a token's probability.

    It has no probability ratio, because the tokens were sampled after a critique and are scored
    without it.
    """

    advantage: float
    gamma: float

    def __call__(self, logprobs: Sequence[Tensor]) -> Tensor:
        return -self.advantage * (logprobs[0] - math.log(self.gamma)).sigmoid().mean()


@dataclass(frozen=True)
class RefinedGroup(Group):
    """A group that may have a `refinement`: a reply that followed a critique, with its reward.

    `built_in` has the stage's own rewards, whatever a user's function made of them.
    """

    refinement: tuple[Sample, float] | None = None
    built_in: Sequence[float | None] = ()

    def advantages(self, standardise: bool = True) -> list[float]:
        return self.all_advantages(standardise)[: len(self.samples)]

    def all_advantages(self, standardise: bool) -> list[float]:
        """Returns the advantages with the refinement's last, since it competes with the others."""
        refined = [self.refinement[1]] if self.refinement else []
        return group_advantages([*self.rewards, *refined], standardise)


@dataclass(frozen=True)
class Case:
    """One prompt to sample a group for, with the function that rewards its replies.

    `request` is asked after the `state`, or alone if there is none. A critique may quote the right
    answer, `truth`, or its worked `solution`.
    """

    state: State | None
    request: str
    think: bool
    truth: str
    rewards: Callable[[Sequence[Sample]], list[float | None]]
    about: Mapping[str, Any]
    solution: str = ""
    question: Question | None = None
    action: Callable[[Sample], str | None] = lambda _sample: None


class Refiner:
    """Samples and rewards the groups of some cases, and refines those that failed throughout."""

    def __init__(self, settings: RefinementSettings, grpo: Grpo) -> None:
        self._settings, self._grpo, self._context = settings, grpo, grpo.context
        self._reward = load_reward(settings.reward)
        teacher = settings.teacher if settings.critique == "steps" else None
        writer = self._context.generator(teacher, settings)
        self._writer = writer.reserving(settings.max_reply_tokens)

    def first_tries(self, cases: Sequence[Case], sampling: SamplingParams) -> list[RefinedGroup]:
        prompts = [self._grpo.encode(case.state, case.request, think=case.think) for case in cases]
        drawn = self._context.sampler.sample(prompts, sampling)
        return [
            RefinedGroup(prompt, samples, case.rewards(samples), case.about)
            for case, prompt, samples in zip(cases, prompts, drawn, strict=True)
        ]

    def groups(
        self, cases: Sequence[Case], sampling: SamplingParams
    ) -> tuple[list[RefinedGroup], dict[str, float]]:
        """Returns each case's finished group, and the metrics that count the refinement's work."""
        groups = self.first_tries(cases, sampling)
        counts = {} if self._settings.critique == "none" else self._refine(groups, cases, sampling)
        return list(map(self._rescored, groups, cases)), counts

    def update(
        self,
        groups: Sequence[RefinedGroup],
        counts: Mapping[str, float],
        standardise: bool = True,
        by_token: bool = False,
    ) -> Update:
        """Adds the refinements to GRPO's update. Each weighs as much as the rest of its group."""
        update = self._grpo.update(groups, standardise=standardise, by_token=by_token)
        examples = list(update.examples)
        for group in groups:
            if group.refinement:
                tokens = group.refinement[0].tokens
                advantage = group.all_advantages(standardise)[-1]
                computed = (Continuation(group.prompt, tokens),) if advantage else ()
                weight = len(group.samples) * (len(tokens) if by_token else 1)
                loss = ShapedLoss(advantage, self._settings.shaping_gamma)
                examples.append(Example(computed, loss, weight))
        known = [reward for group in groups for reward in group.built_in if reward is not None]
        metrics = dict(update.metrics)
        metrics["correct"] = mean([reward == CORRECT for reward in known])
        metrics["malformed"] = mean([reward == MALFORMED for reward in known])
        if self._settings.reward:
            metrics["unrewarded"] = sum(list(group.rewards).count(None) for group in groups)
        # Critiques and refinements add to the sampled tokens.
        metrics |= {key: metrics.get(key, 0) + count for key, count in counts.items()}
        logged = [dict(row) for row in update.samples]
        for row, group in zip(logged, groups, strict=False):
            if group.refinement:
                sample, reward = group.refinement
                row |= {"refinement": sample.text, "refinement_reward": reward}
        return Update(examples, metrics=metrics, samples=logged)

    def _rescored(self, group: RefinedGroup, case: Case) -> RefinedGroup:
        """Applies the user's reward. That comes last, so it does not decide what is critiqued."""

        def score(sample: Sample, reward: float | None) -> float | None:
            action = case.action(sample)
            seen = Completion(sample.text, reward, case.truth, action, case.state, case.question)
            return self._reward(seen)

        refinement = None
        if group.refinement and (reward := score(*group.refinement)) is not None:
            refinement = (group.refinement[0], reward)
        rewards = list(map(score, group.samples, group.rewards))
        return replace(group, rewards=rewards, built_in=group.rewards, refinement=refinement)

    def _refine(
        self, groups: list[RefinedGroup], cases: Sequence[Case], sampling: SamplingParams
    ) -> dict[str, float]:
        counts = Counter(dict.fromkeys(_COUNTED, 0))
        # A reply whose check failed may have been right.
        failed = [
            i for i, g in enumerate(groups) if all(r is not None and r < CORRECT for r in g.rewards)
        ]
        tries = [(i, _said(sample)) for i in failed for sample in groups[i].samples]
        draws = random.Random(sampling.seed)
        critiques = self._critiques([(cases[i], said) for i, said in tries], draws, counts)
        asked = []
        for (i, said), critique in zip(tries, critiques, strict=True):
            try:
                asked.append((i, critique, self._second_prompt(cases[i], said, critique)))
            except InputError:
                counts["critiques_too_long"] += 1
        again = replace(sampling, count=1, seed=draws.getrandbits(63))
        drawn = self._context.sampler.sample([prompt for *_, prompt in asked], again)
        for (i, critique, _), (sample,) in zip(asked, drawn, strict=True):
            counts["sampled_tokens"] += len(sample.tokens)
            (reward,), best = cases[i].rewards([sample]), groups[i].refinement
            if reward is not None and (best is None or reward > best[1]):
                about = {**cases[i].about, "critique": critique}
                groups[i] = replace(groups[i], about=about, refinement=(sample, reward))
        kept = [group.refinement[1] for group in groups if group.refinement]
        counts.update(failed_groups=len(failed), rescued_groups=kept.count(CORRECT))
        return dict(counts)

    def _critiques(
        self, tries: Sequence[tuple[Case, str]], draws: random.Random, counts: Counter[str]
    ) -> list[str]:
        """Returns each try's critique. Where no review is usable, it gives the right answer."""
        kind = self._settings.critique
        template = _TEMPLATES.get(kind, _TEMPLATES["answer"])
        critiques = [template.format(case.truth) for case, _ in tries]
        waiting = list(range(len(tries))) if kind == "steps" else []
        for _ in range(_REVIEW_TRIES):
            reviews = self._reviews([tries[i] for i in waiting], draws) if waiting else []
            usable = {i: text for i, text in zip(waiting, reviews, strict=True) if text}
            critiques = [usable.get(i, critique) for i, critique in enumerate(critiques)]
            waiting = [i for i in waiting if i not in usable]
        counts["unusable_critiques"] += len(waiting)
        return critiques

    def _reviews(self, tries: Sequence[tuple[Case, str]], draws: random.Random) -> list[str]:
        """Returns the writer's review of each try, or an empty text where it cannot be used."""
        asked: dict[int, Any] = {}
        for index, (case, said) in enumerate(tries):
            task = _REVIEW.format(case.solution or case.truth)
            text = paragraphs(case.request, _EARLIER.format(said), task)
            if self._fits(case.state, text):
                asked[index] = (case.state, text) if case.state else turns(text)
        tokens, seed = self._settings.max_reply_tokens, draws.getrandbits(63)
        sampling = SamplingParams(tokens, temperature=_REVIEW_TEMPERATURE, seed=seed)
        speak = self._writer.ask if tries[0][0].state else self._writer.answer
        reviews = [""] * len(tries)
        for index, reply in zip(asked, speak([*asked.values()], sampling, False), strict=True):
            text = after_thought(reply.text)
            _, judged, verdict = text.lower().rpartition("verdict")
            approves = judged and verdict.lstrip(":*\"' ").startswith("correct")
            reviews[index] = "" if reply.truncated or approves else text
        return reviews

    def _fits(self, state: State | None, text: str) -> bool:
        if scorer := self._writer.scorer:
            renderer = scorer.renderer
            try:
                if state:
                    renderer.asking(state, text, False)
                else:
                    renderer.alone(turns(text), False)
            except InputError:
                return False
        return True

    def _second_prompt(self, case: Case, said: str, critique: str) -> Tokens:
        renderer, feedback = self._context.renderer, paragraphs(critique, _AGAIN)
        if case.state is None:
            return renderer.alone(turns(case.request, said, feedback), case.think)
        request = paragraphs(case.request, _EARLIER.format(said), feedback)
        return renderer.asking(case.state, request, case.think)


def _said(sample: Sample) -> str:
    return after_thought(sample.text) or "(no answer)"
