"""Arms over several seeds, and paired differences between them."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
from scipy.stats import binomtest

from act.agents.decoding import DECODED_METRICS, Decoding
from act.evaluation.stored import Stored
from act.evaluation.summary import Outcome, bootstrap, summarise
from act.runtime.console import notice

Row = dict[str, Any]
Item = tuple[str, int | None, str | None, int]
"""An episode, a step and a kind of alternative, and which of that step's pairs it is."""
Scores = dict[int, dict[Item, Outcome]]
"""One metric's outcomes, by seed."""

BETTER, WORSE, UNDECIDED = "better", "worse", "no measurable difference"
# The others describe the data or a bias, so more of them is not better.
COMPARED = (
    *("action_accuracy", "success", "score", "judgment_accuracy"),
    *("call_or_speak_accuracy", "tool_name_accuracy", "argument_accuracy", "prose_likelihood"),
    *("answer_accuracy", "answer_score", "accuracy"),
)
UNSEEDED = -1
"""The seed of an arm that trains nothing, and so stands beside every seed of another."""
_SIGN_FLIPS = 10_000
_SIGNIFICANCE = 0.05


class Measure(NamedTuple):
    """A metric on a split. `items` is the digest of the held-out data."""

    env: str
    split: str
    metric: str
    items: str


@dataclass
class ArmResults:
    """By seed: the evaluations, and the folders of the runs that led to them, first to last."""

    name: str
    versus: tuple[str, ...] = ()
    evaluations: dict[int, list[Stored]] = field(default_factory=dict)
    runs: dict[int, list[Path]] = field(default_factory=dict)

    def scores(self) -> dict[Measure, Scores]:
        """Of two evaluations of the same data, the later wins."""
        found: dict[Measure, Scores] = defaultdict(dict)
        for seed, evaluations in self.evaluations.items():
            for stored in evaluations:
                for metric, items in _by_item(stored.outcomes).items():
                    found[Measure(stored.env, stored.split, metric, stored.items)][seed] = items
        return dict(found)

    def decoding(self, measure: Measure) -> Decoding:
        found = [
            Decoding.of(stored.settings)
            for evaluations in self.evaluations.values()
            for stored in evaluations
            if Measure(stored.env, stored.split, measure.metric, stored.items) == measure
            and any(outcome.metric == measure.metric for outcome in stored.outcomes)
        ]
        return found[-1]

    def env_label(self, measure: Measure) -> str:
        """Data sets of one name, such as two files called test.jsonl, are told apart."""
        sources = {
            stored.items: stored.settings.get("questions") or stored.env
            for evaluations in self.evaluations.values()
            for stored in evaluations
            if (stored.env, stored.split) == (measure.env, measure.split)
        }
        if len(sources) == 1:
            return measure.env
        return f"{sources[measure.items]} ({measure.items[:6]})"


def arm_rows(arm: ArmResults, seed: int) -> Iterator[Row]:
    """Result rows of the outcomes averaged over seeds. Totals gain each seed's own value."""
    for measure, scores in arm.scores().items():
        env, split = arm.env_label(measure), measure.split
        if not (pooled := _averaged(scores, list(scores))):
            notice(f"{arm.name} gets no {measure.metric} on {split}: its seeds share no item.")
            continue
        total, *parts = summarise(pooled.values(), seed, arm=arm.name, env=env, split=split)
        by_seed = {str(s): fmean(items[key].value for key in pooled) for s, items in scores.items()}
        by_seed.pop(str(UNSEEDED), None)
        yield from arm.decoding(measure).labelled([total | {"seeds": by_seed}, *parts])


def differences(arms: Sequence[ArmResults], seed: int) -> Iterator[Row]:
    """Each arm less each of its `versus`, wherever both were measured on the same items."""
    scores = {arm.name: arm.scores() for arm in arms}
    named = {arm.name: arm for arm in arms}
    for arm in arms:
        for other in arm.versus:
            for key, ours in scores[arm.name].items():
                theirs = scores[other].get(key)
                if key.metric in COMPARED and theirs and (found := _paired(ours, theirs, seed)):
                    where = {"env": arm.env_label(key), "split": key.split, "metric": key.metric}
                    if key.metric in DECODED_METRICS:
                        labels = dict.fromkeys(a.decoding(key).label for a in (arm, named[other]))
                        where["decoding"] = " against ".join(labels)
                    yield {"arm": arm.name, "versus": other, **where, **found}


def _paired(ours: Scores, theirs: Scores, seed: int) -> Row | None:
    """Over the seeds that both have, or else over all of each side's."""
    seeds = sorted(ours.keys() & theirs.keys())
    first, second = _averaged(ours, seeds or list(ours)), _averaged(theirs, seeds or list(theirs))
    items = [key for key in first if key in second]
    if not items:
        return None
    by_episode = defaultdict(list)
    for key in items:
        by_episode[key[0]].append(first[key].value - second[key].value)
    sums = np.array([sum(gaps) for gaps in by_episode.values()])
    counts = np.array([len(gaps) for gaps in by_episode.values()])
    value = float(sums.sum() / len(items))
    low, high = bootstrap(sums, counts, seed) if len(sums) > 1 else (-1.0, 1.0)
    if not sums.any():
        # No resample differs, but this share of episodes could without one being seen.
        high = float(binomtest(0, len(sums)).proportion_ci(method="wilson").high)
        low = -high
    # A difference is replicated no more often than its trained side with the fewest seeds.
    trained = [sorted(side) for side in (ours, theirs) if UNSEEDED not in side]
    by_seed = {
        str(s): fmean(ours.get(s, first)[k].value - theirs.get(s, second)[k].value for k in items)
        for s in seeds or min(trained, key=len)
        if s != UNSEEDED
    }
    p_value = _sign_flip(sums, seed)
    seeds_agree = all(gap * value > 0 for gap in by_seed.values())
    measurable = p_value < _SIGNIFICANCE and low * high > 0 and seeds_agree
    figures = {"value": value, "low": low, "high": high, "n": len(items), "p_value": p_value}
    verdict = (BETTER if value > 0 else WORSE) if measurable else UNDECIDED
    return figures | {"seeds": by_seed, "verdict": verdict}


def _sign_flip(sums: Any, seed: int) -> float:
    """How often swapping the two arms within episodes gives a difference as large.

    A bootstrap alone is too sure of itself when few episodes differ.
    """
    sums = sums[sums != 0]
    generator = np.random.default_rng(seed)
    flipped = np.zeros(_SIGN_FLIPS)
    for gap in sums:
        flipped += generator.choice([-gap, gap], _SIGN_FLIPS)
    as_large = (abs(flipped) >= abs(sums.sum()) - 1e-9).sum()
    return float((as_large + 1) / (_SIGN_FLIPS + 1))


def _by_item(outcomes: Sequence[Outcome]) -> dict[str, dict[Item, Outcome]]:
    found: dict[str, dict[Item, Outcome]] = defaultdict(dict)
    seen: Counter[object] = Counter()
    for one in outcomes:
        place = one.episode_id, one.step, one.origin
        seen[one.metric, place] += 1
        found[one.metric][*place, seen[one.metric, place]] = one
    return found


def _averaged(
    scores: Mapping[int, Mapping[Item, Outcome]], seeds: list[int]
) -> dict[Item, Outcome]:
    """The items that every seed has. A simulator's failure can leave one out."""
    return {
        key: replace(outcome, value=fmean(scores[seed][key].value for seed in seeds))
        for key, outcome in scores[seeds[0]].items()
        if all(key in scores[seed] for seed in seeds)
    }
