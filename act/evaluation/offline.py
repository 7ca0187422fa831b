"""Metrics that need no simulator: judging pairs, and predicting the expert's next action."""

from collections.abc import Callable, Iterator, Sequence
from math import exp
from statistics import fmean
from typing import Any, TypeVar

from act.agents.policy import Agent
from act.data.pairs import PairSet
from act.data.records import Episode, Pair, State
from act.data.tool_calls import parse_calls
from act.evaluation.blind import blind_outcomes
from act.evaluation.predictions import Prediction
from act.evaluation.summary import UNANSWERED, Outcome
from act.inference.generators import LocalGenerator
from act.inference.split import total_logprobs
from act.judges.base import Judgment, Verdicts
from act.runtime import ranks
from act.runtime.console import progress
from act.runtime.journal import UNKEPT, Journal

T = TypeVar("T")
R = TypeVar("R")

_ITEMS_PER_RANK = 64


def judge_pairs(
    judge: Callable[[list[tuple[State, Pair]]], list[Judgment]],
    data: PairSet,
    pairs: Sequence[Pair],
    journal: Journal = UNKEPT,
) -> list[Judgment]:
    def work(batch: list[Pair]) -> list[Judgment]:
        return judge([(data.state(pair), pair) for pair in batch])

    return in_batches("Judging pairs", pairs, work, journal, lambda pair: pair, Judgment)


def judgment_outcomes(
    data: PairSet, pairs: Sequence[Pair], verdicts: Sequence[Verdicts]
) -> Iterator[Outcome]:
    """A reply that names neither candidate is wrong, and takes no part in the position rate."""
    blind = blind_outcomes(data, pairs)
    for pair, (first, second), guess in zip(pairs, verdicts, blind, strict=True):
        values = {"judgment_accuracy": ((first or 0) + (second or 0)) / 2, "blind_accuracy": guess}
        places = [p for p in (first, None if second is None else 1 - second) if p is not None]
        if places:
            values["first_position_rate"] = fmean(places)
        episode = data.episodes[pair.episode_id]
        for metric, value in values.items():
            silent = metric == "judgment_accuracy" and None in (first, second)
            yield Outcome(
                *(metric, episode.id, episode.task, value, pair.step, pair.origin),
                group=episode.group,
                flag=UNANSWERED if silent else "",
            )


def predict_actions(
    agent: Agent, episodes: Sequence[Episode], journal: Journal = UNKEPT
) -> list[Prediction]:
    def work(batch: list[tuple[Episode, int]]) -> list[str | None]:
        return agent.act([episode.state(step) for episode, step in batch])

    steps = [(episode, step) for episode in episodes for step in episode.targets()]
    actions = in_batches(
        "Predicting actions", steps, work, journal, lambda at: (at[0].id, at[1]), str | None
    )
    return [Prediction(*place, action) for place, action in zip(steps, actions, strict=True)]


def prose_outcomes(
    generator: LocalGenerator, episodes: Sequence[Episode], microbatch: int, journal: Journal
) -> Iterator[Outcome]:
    """How likely a tool-calling agent finds what the expert said, by the geometric mean a token."""

    def work(batch: list[tuple[Episode, int]]) -> list[float]:
        replies = [generator.renderer.logged(*place) for place in batch]
        totals = total_logprobs(generator.model, replies, microbatch)
        return [exp(total / len(one.tokens)) for total, one in zip(totals, replies, strict=True)]

    spoken = [
        (episode, step)
        for episode in episodes
        for step in episode.targets()
        if episode.tools is not None and not parse_calls(episode.steps[step].action)
    ]
    values = in_batches(
        "Scoring prose", spoken, work, journal, lambda at: ("prose", at[0].id, at[1]), float
    )
    for (episode, step), value in zip(spoken, values, strict=True):
        yield Outcome(
            "prose_likelihood", episode.id, episode.task, value, step, group=episode.group
        )


def in_batches(
    label: str,
    items: Sequence[T],
    work: Callable[[list[T]], list[R]],
    journal: Journal,
    key: Callable[[T], object],
    kind: Any,
) -> list[R]:
    """Each item's result, of the type `kind`, from the journal or else from `work`."""

    def results(waiting: list[T]) -> Iterator[R]:
        size = _ITEMS_PER_RANK * ranks.size()
        with progress(label, len(waiting)) as advance:
            for start in range(0, len(waiting), size):
                batch = work(waiting[start : start + size])
                yield from batch
                advance(len(batch))

    return list(journal.each(items, key, kind, results))
