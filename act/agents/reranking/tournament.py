"""An ACT critic as a re-ranker: every two candidates are judged against each other."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from statistics import fmean

from act.agents.reranking.decision import Options
from act.data.records import Pair, State
from act.inference.generators import TextGenerator
from act.judges import judge_for
from act.judges.base import JudgeSettings, Judgment
from act.models.tree import Continuation
from act.prompts.messages import both_orders

# The pairs grow with the square of this.
MOST_CANDIDATES = 32


@dataclass(frozen=True)
class Tournament:
    """Sets each candidate's `q` to its mean chance of being picked over each of the others."""

    generator: TextGenerator
    settings: JudgeSettings

    def assess(self, cases: Sequence[tuple[State, Options]]) -> list[Options]:
        judge = judge_for(self.settings.judge)
        generator = judge.prepare(self.generator, self.settings)
        matches = [
            [Pair("", 0, "id", a.action, b.action, "policy") for a, b in combinations(found, 2)]
            for found in (options.candidates for _, options in cases)
        ]
        asked = [(s, pair) for (s, _), pairs in zip(cases, matches, strict=True) for pair in pairs]
        judgments = iter(judge.judge(asked, generator, self.settings))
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
        judge, read = judge_for(self.settings.judge), list[Continuation]()
        for pair, judgment in judged.items():
            read += judge.continuations(renderer, state, pair, judgment)
        return scorer.model.cost(read)
