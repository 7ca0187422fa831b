"""An ACT critic's judgment of pairs, each shown in both orders."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Literal, Protocol

from scipy.special import expit

from act.config.settings import ModelSettings
from act.data.records import Pair, State, normalise
from act.inference.generators import LocalGenerator, TextGenerator
from act.inference.protocol import SamplingParams
from act.prompts.messages import Judge, both_orders, parse_action, question_about

AnyJudge = Literal[Judge, "likelihood"]
"""The judges that a critic stage trains, and the one that any policy is."""

_LEAST_DOUBT = 1e-6

Verdicts = tuple[float | None, float | None]
"""With the expert's action first, then second: 1 if it was picked, 0 if the alternative was,
0.5 for a tie, and None if the reply named neither."""


@dataclass(frozen=True)
class Judgment:
    """`replies` is what a reasoned judge wrote, in each order.

    `chance` is that of picking the expert's action, over both orders.
    """

    verdicts: Verdicts
    replies: tuple[str, ...] = ()
    chance: float = 0.5


class PairJudge(Protocol):
    def judge(self, cases: Sequence[tuple[State, Pair]]) -> list[Judgment]: ...


@dataclass(frozen=True)
class DirectJudge:
    generator: LocalGenerator
    tokens_per_microbatch: int

    def judge(self, cases: Sequence[tuple[State, Pair]]) -> list[Judgment]:
        answers = [answer for case in cases for answer in self.generator.renderer.verdicts(*case)]
        margins = _margins(self.generator.totals(answers, self.tokens_per_microbatch))
        return [
            Judgment((_pick(first), _pick(second)), chance=float(expit((first + second) / 2)))
            for first, second in zip(margins[0::2], margins[1::2], strict=True)
        ]


@dataclass(frozen=True)
class PointwiseJudge:
    """Sees one action at a time, so the order of a pair cannot sway it."""

    generator: LocalGenerator
    tokens_per_microbatch: int

    def log_odds(self, cases: Sequence[tuple[State, str]]) -> list[float]:
        """Of each action's being right."""
        answers = [answer for case in cases for answer in self.generator.renderer.approval(*case)]
        return _margins(self.generator.totals(answers, self.tokens_per_microbatch))

    def judge(self, cases: Sequence[tuple[State, Pair]]) -> list[Judgment]:
        odds = self.log_odds([(s, a) for s, pair in cases for a in (pair.expert, pair.alternative)])
        return [Judgment((_pick(m), _pick(m)), chance=float(expit(m))) for m in _margins(odds)]


@dataclass(frozen=True)
class LikelihoodJudge(PointwiseJudge):
    """Is asked nothing. An action is as likely to be right as the model is to take it."""

    def log_odds(self, cases: Sequence[tuple[State, str]]) -> list[float]:
        replies = [self.generator.renderer.demonstration(*case) for case in cases]
        totals = self.generator.totals(replies, self.tokens_per_microbatch)
        return [total - math.log(max(-math.expm1(total), _LEAST_DOUBT)) for total in totals]


@dataclass(frozen=True)
class ReasonedJudge:
    generator: TextGenerator
    max_reply_tokens: int

    def judge(self, cases: Sequence[tuple[State, Pair]]) -> list[Judgment]:
        asked = [
            (state, question_about(order, "reasoned"))
            for state, pair in cases
            for order in both_orders(pair)
        ]
        sampling = SamplingParams(self.max_reply_tokens, temperature=0)
        texts = [reply.text for reply in self.generator.ask(asked, sampling, think=True)]
        judgments = []
        for (_, pair), *replies in zip(cases, texts[0::2], texts[1::2], strict=True):
            meaning = {normalise(pair.expert): 1.0, normalise(pair.alternative): 0.0}
            first, second = (meaning.get(normalise(parse_action(text) or "")) for text in replies)
            chance = fmean(0.5 if pick is None else pick for pick in (first, second))
            judgments.append(Judgment((first, second), tuple(replies), chance))
        return judgments


def make_judge(
    generator: TextGenerator, kind: AnyJudge, max_reply_tokens: int, settings: ModelSettings
) -> PairJudge:
    if kind == "reasoned":
        return ReasonedJudge(generator.reserving(max_reply_tokens), max_reply_tokens)
    scorer = generator.require_scorer(f"The {kind} judge", "Use --set judge=reasoned.")
    tokens = settings.microbatch(scorer.model.device.type)
    if kind == "direct":
        return DirectJudge(scorer, tokens)
    return (PointwiseJudge if kind == "pointwise" else LikelihoodJudge)(scorer, tokens)


def _margins(scores: Sequence[float]) -> list[float]:
    """Of each two scores in turn, the first less the second."""
    return [first - second for first, second in zip(scores[0::2], scores[1::2], strict=True)]


def _pick(margin: float) -> float:
    return 0.5 if margin == 0 else float(margin > 0)
