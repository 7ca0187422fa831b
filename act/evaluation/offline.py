"""Metrics that need no simulator: judging pairs, and predicting the expert's next action."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Protocol, TypeVar

import torch

from act.agents import Agent
from act.blind import blind_outcomes
from act.console import notice, progress
from act.evaluation.summary import Outcome
from act.models.language_model import LanguageModel
from act.pairs import PairSet
from act.prompter import Prompter
from act.prompts import both_orders
from act.records import Episode, Pair, State, normalise
from act.sampling.protocol import Sampler, Sampling

T = TypeVar("T")

_ITEMS_PER_CALL = 64

Verdicts = tuple[float | None, float | None]
"""With the expert's action first, then second: 1 if it was picked, 0 if the alternative was,
0.5 for a tie, and None if the reply named neither."""


class PairJudge(Protocol):
    def judge(self, cases: Sequence[tuple[State, Pair]]) -> list[Verdicts]: ...


@dataclass(frozen=True)
class DirectJudge:
    model: LanguageModel
    prompter: Prompter
    tokens_per_microbatch: int

    def judge(self, cases: Sequence[tuple[State, Pair]]) -> list[Verdicts]:
        answers = [answer for case in cases for answer in self.prompter.verdicts(*case)]
        scores = self.model.score_all(answers, self.tokens_per_microbatch)
        totals = torch.stack([score.sum() for score in scores]).tolist()
        picks = [
            0.5 if expert == other else float(expert > other)
            for expert, other in zip(totals[0::2], totals[1::2], strict=True)
        ]
        return list(zip(picks[0::2], picks[1::2], strict=True))


@dataclass(frozen=True)
class ReasonedJudge:
    """`replies` collects what it wrote, two texts a pair."""

    sampler: Sampler
    prompter: Prompter
    max_reply_tokens: int
    replies: list[str] = field(default_factory=list)

    def judge(self, cases: Sequence[tuple[State, Pair]]) -> list[Verdicts]:
        asked = [(state, pair, order) for state, pair in cases for order in both_orders(pair)]
        prompts = [self.prompter.judging(state, order, "reasoned") for state, _, order in asked]
        groups = self.sampler.sample(prompts, Sampling(self.max_reply_tokens, temperature=0))
        self.replies.extend(reply.text for (reply,) in groups)
        picks = []
        for (_, pair, _), (reply,) in zip(asked, groups, strict=True):
            meaning = {normalise(pair.expert): 1.0, normalise(pair.alternative): 0.0}
            picks.append(meaning.get(normalise(self.prompter.read_reasoned(reply.text) or "")))
        return list(zip(picks[0::2], picks[1::2], strict=True))


def judgment_outcomes(judge: PairJudge, data: PairSet, pairs: Sequence[Pair]) -> Iterator[Outcome]:
    """A reply that names neither candidate is wrong, and takes no part in the position rate."""
    verdicts = [
        verdict
        for batch in in_batches(pairs, "Judging pairs")
        for verdict in judge.judge([(data.state(pair), pair) for pair in batch])
    ]
    if unanswered := sum(pick is None for verdict in verdicts for pick in verdict):
        notice(f"{unanswered} of {2 * len(pairs)} replies named neither candidate: counted wrong.")
    blind = blind_outcomes(data, pairs)
    for pair, (first, second), guess in zip(pairs, verdicts, blind, strict=True):
        values = {"judgment_accuracy": ((first or 0) + (second or 0)) / 2, "blind_accuracy": guess}
        places = [p for p in (first, None if second is None else 1 - second) if p is not None]
        if places:
            values["first_position_rate"] = fmean(places)
        task = data.episodes[pair.episode_id].task
        for metric, value in values.items():
            yield Outcome(metric, pair.episode_id, task, value, pair.step, pair.origin)


def action_outcomes(agent: Agent, episodes: Sequence[Episode]) -> Iterator[Outcome]:
    steps = [(episode, step) for episode in episodes for step in episode.targets()]
    unanswered = 0
    for batch in in_batches(steps, "Predicting actions"):
        actions = agent.act([episode.state(step) for episode, step in batch])
        unanswered += actions.count(None)
        for (episode, step), action in zip(batch, actions, strict=True):
            right = normalise(action or "") == normalise(episode.steps[step].action)
            yield Outcome("action_accuracy", episode.id, episode.task, float(right), step)
    if unanswered:
        notice(
            f"{unanswered} of {len(steps)} replies named no action within max_action_tokens: "
            "counted wrong."
        )


def in_batches(items: Sequence[T], label: str) -> Iterator[Sequence[T]]:
    with progress(label, len(items)) as advance:
        for start in range(0, len(items), _ITEMS_PER_CALL):
            batch = items[start : start + _ITEMS_PER_CALL]
            yield batch
            advance(len(batch))
