"""An ACT critic as a re-ranker: every two candidates are judged against each other."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from pathlib import Path
from statistics import fmean
from typing import Any

from act.agents.judges import AnyJudge, Judgment, make_judge
from act.agents.reranking.decision import Options
from act.config.settings import ModelSettings
from act.data.records import Pair, State
from act.data.runs import ENDPOINT
from act.inference.generators import TextGenerator
from act.models.tree import Continuation
from act.prompts.messages import both_orders

# The pairs grow with the square of this.
MOST_CANDIDATES = 32


@dataclass(frozen=True)
class Tournament:
    """A candidate's `q` is its mean chance of being picked over each of the others."""

    generator: TextGenerator
    kind: AnyJudge
    max_reply_tokens: int
    settings: ModelSettings

    def assess(self, cases: Sequence[tuple[State, Options]]) -> list[Options]:
        judge = make_judge(self.generator, self.kind, self.max_reply_tokens, self.settings)
        matches = [
            [Pair("", 0, "id", a.action, b.action, "policy") for a, b in combinations(found, 2)]
            for found in (options.candidates for _, options in cases)
        ]
        asked = [(s, pair) for (s, _), pairs in zip(cases, matches, strict=True) for pair in pairs]
        judgments = iter(judge.judge(asked))
        return [
            self._tally(*case, {pair: next(judgments) for pair in pairs})
            for case, pairs in zip(cases, matches, strict=True)
        ]

    def _tally(self, state: State, options: Options, judged: Mapping[Pair, Judgment]) -> Options:
        chances, notes = defaultdict(list), defaultdict(list)
        for pair, judgment in judged.items():
            chances[pair.expert].append(judgment.chance)
            chances[pair.alternative].append(1 - judgment.chance)
            # A reply goes with the candidate that was shown first.
            for (action, rival), reply in zip(both_orders(pair), judgment.replies, strict=False):
                notes[action].append(f"Against {rival}: {reply}")
        candidates = (
            replace(one, q=fmean(chances[one.action] or [0.5]), note="\n".join(notes[one.action]))
            for one in options.candidates
        )
        return Options(tuple(candidates), options.tokens + self._cost(state, judged))

    def _cost(self, state: State, judged: Mapping[Pair, Judgment]) -> int:
        scorer = self.generator.scorer
        if not (judged and scorer):
            return 0
        # A copy, so that these prompts are not counted twice.
        renderer = replace(scorer.renderer, counts=scorer.renderer.counts.copy())
        read: list[Continuation] = []
        for pair, judgment in judged.items():
            read += renderer.verdicts(state, pair) if self.kind == "direct" else ()
            for action in (pair.expert, pair.alternative) * (self.kind == "pointwise"):
                read += renderer.approval(state, action)
            for order, reply in zip(both_orders(pair), judgment.replies, strict=False):
                prompt = renderer.judging(state, order, "reasoned")
                read.append(Continuation(prompt, renderer.chat.reply(reply)))
        return scorer.model.cost(read)


def endpoint_judge(name: str | Path) -> dict[str, Any]:
    """An endpoint gives only text, so by default it judges by reasoning."""
    return {"judge": "reasoned"} if str(name).startswith(ENDPOINT) else {}
