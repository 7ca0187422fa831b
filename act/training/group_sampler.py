"""Draws groups of replies, and gives a group that failed throughout a critique and another try."""

import random
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from act.data.chats import after_thought, paragraphs, turns
from act.data.questions.question import Question
from act.data.records import State
from act.errors import InputError
from act.inference.protocol import Sample, SamplingParams
from act.models.tree import Tokens
from act.rewards.actions import CORRECT
from act.rewards.custom import Completion, load_reward
from act.training.grpo import Group
from act.training.method import TrainContext
from act.training.on_policy import SampledSettings

_TEMPLATES = {"indicative": "That is wrong.", "answer": "That is wrong. The right answer is: {}"}
_EARLIER = "An earlier reply was:\n{}"
_AGAIN = "Answer again, as if for the first time."
_REVIEW = (
    "The right answer is:\n{}\n\nDo not answer yourself. Go through the earlier reply step by "
    'step, and say where it goes astray. End with "Verdict: correct" or "Verdict: wrong".'
)
_REVIEW_TEMPERATURE, _REVIEW_TRIES = 0.7, 3
_COUNTED = ("failed_groups", "rescued_groups", "unusable_critiques", "critiques_too_long")


@dataclass(frozen=True)
class Case:
    """A request, about a state or a question. `truth` and `solution` are for critiques."""

    state: State | None
    request: str
    think: bool
    truth: str
    rewards: Callable[[Sequence[Sample]], list[float | None]]
    about: Mapping[str, Any]
    solution: str = ""
    question: Question | None = None
    action: Callable[[Sample], str | None] = lambda _sample: None


class GroupSampler:
    def __init__(self, settings: SampledSettings, context: TrainContext) -> None:
        self._settings, self._context = settings, context
        self._reward = load_reward(settings.reward)
        writer = context.generator(
            settings.teacher if settings.critique == "steps" else None, settings
        )
        self._writer = writer.reserving(settings.max_reply_tokens)

    def first(self, cases: Sequence[Case], sampling: SamplingParams) -> list[Group]:
        prompts = [self._prompt(case) for case in cases]
        drawn = self._context.sampler.sample(prompts, sampling)
        return [
            Group(prompt, samples, case.rewards(samples), case.about)
            for case, prompt, samples in zip(cases, prompts, drawn, strict=True)
        ]

    def groups(
        self, cases: Sequence[Case], sampling: SamplingParams
    ) -> tuple[list[Group], dict[str, float]]:
        """With the best refinement of each group that failed, and the counts of that work."""
        groups = self.first(cases, sampling)
        counts = {} if self._settings.critique == "none" else self._refine(groups, cases, sampling)
        return list(map(self._rescored, groups, cases)), counts

    def _rescored(self, group: Group, case: Case) -> Group:
        """The user's reward comes last, so it has no say in which groups get a critique."""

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
        self, groups: list[Group], cases: Sequence[Case], sampling: SamplingParams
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
                asked.append((i, critique, self._prompt(cases[i], said, critique)))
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
        """A review that is cut short or calls the reply correct gives way to the true answer."""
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
        """Empty where there is none to use."""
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
                renderer.asking(state, text, False) if state else renderer.alone(turns(text), False)
            except InputError:
                return False
        return True

    def _prompt(self, case: Case, said: str = "", critique: str = "") -> Tokens:
        renderer, feedback = self._context.renderer, paragraphs(critique, _AGAIN)
        if case.state is None:
            later = (said, feedback) if critique else ()
            return renderer.alone(turns(case.request, *later), case.think)
        later = (_EARLIER.format(said), feedback) if critique else ()
        return renderer.asking(case.state, paragraphs(case.request, *later), case.think)


def _said(sample: Sample) -> str:
    return after_thought(sample.text) or "(no answer)"
