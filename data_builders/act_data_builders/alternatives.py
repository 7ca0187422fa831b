"""Pairs from episodes: each kind proposes alternatives, and one filter keeps or counts them."""

import random
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby, islice
from typing import Protocol

from act.data.mirrors import MIRRORED, Mirrors
from act.data.records import Episode, Pair, State, Step, normalise
from act.runtime.console import progress
from act.runtime.journal import UNKEPT, Journal, digest
from act_data_builders.aliases import Canonical, is_alias
from act_data_builders.hints import Phrasebook
from act_data_builders.matched import match
from act_data_builders.settings import Kind, PairSettings

_STATES_PER_CALL = 32


class Proposer(Protocol):
    def propose(
        self, states: Sequence[State], count: int, temperature: float
    ) -> list[list[str | None]]:
        """`count` sampled actions for each state, with None for a reply that names no action."""


def make_pairs(
    episodes: Sequence[Episode],
    settings: PairSettings,
    agent: Proposer | None = None,
    phrasebook: Phrasebook | None = None,
    listed: Mapping[str, Sequence[Sequence[str]]] | None = None,
    fallbacks: Counter[str] | None = None,
    journal: Journal = UNKEPT,
) -> tuple[list[Pair], dict[str, Counter[str]]]:
    """The pairs, and counts of the states and alternatives dropped, as `kind/reason`.

    `listed` has valid actions by episode and step, and takes the place of `Step.admissible`.
    `fallbacks` is as in `match`.
    """
    canonical = phrasebook.canonical if phrasebook else normalise
    everywhere = [(episode, index) for episode in episodes for index in range(len(episode.steps))]
    # The options of a clarification may be identical objects, so none of them is worse.
    skip = frozenset(
        (episode.id, index)
        for episode, index in everywhere
        if phrasebook and phrasebook.is_clarification(episode.steps[index].observation)
    )
    states = Counter({"ambiguity_prompt": len(skip)})
    skip |= {(episode.id, index) for episode, index in everywhere if episode.steps[index].masked}
    states["masked"] = len(skip) - states["ambiguity_prompt"]
    places = [(episode, index) for episode, index in everywhere if (episode.id, index) not in skip]
    count = settings.alternatives_per_state
    proposals: dict[Kind, Iterator[Iterable[str | None]]] = {}
    for kind in settings.alternatives:
        if kind == "matched":
            matches = match(episodes, count, settings.seed, canonical, skip, fallbacks)
            proposals[kind] = iter([matches[episode.id, index] for episode, index in places])
        elif kind == "admissible":
            proposals[kind] = _shuffled_valid(places, listed or {}, settings.seed)
        elif kind == MIRRORED:
            proposals[kind] = _mirrored(episodes, places, settings.seed)
        else:
            assert agent is not None
            proposals[kind] = iter(_sampled(places, agent, settings, journal))

    pairs = []
    alternatives: Counter[str] = Counter()
    for episode, index in places:
        step = episode.steps[index]
        used: set[str] = set()
        for kind, proposed in proposals.items():
            faults: list[str] = []
            kept = list(islice(_usable(next(proposed), step, used, canonical, faults), count))
            pairs += [Pair(episode.id, index, episode.split, step.action, a, kind) for a in kept]
            alternatives.update(f"{kind}/{fault}" for fault in faults)
            states[f"{kind}/no_alternative"] += not kept
    return pairs, {"states": +states, "alternatives": alternatives}


def given_pairs(
    episodes: Iterable[Episode], rejected: Mapping[str, tuple[int, str]]
) -> tuple[list[Pair], Counter[str]]:
    """Ready-made pairs, and counts of those dropped. Their makers judged them, so aliases stay."""
    pairs = []
    dropped: Counter[str] = Counter()
    for episode in episodes:
        index, alternative = rejected[episode.id]
        expert = episode.steps[index].action
        if not (key := normalise(alternative)):
            dropped["given/unparsable"] += 1
        elif key == normalise(expert):
            dropped["given/same_as_expert"] += 1
        else:
            pairs.append(Pair(episode.id, index, episode.split, expert, alternative, "given"))
    return pairs, dropped


def _usable(
    candidates: Iterable[str | None],
    step: Step,
    used: set[str],
    canonical: Canonical,
    faults: list[str],
) -> Iterator[str]:
    """Yields the candidates that make a new pair, and adds to `faults` why others do not."""
    for action in candidates:
        if action is None or not (key := normalise(action)):
            faults.append("unparsable")
        elif key == normalise(step.action):
            faults.append("same_as_expert")
        elif is_alias(step.action, action, step.admissible, canonical):
            faults.append("alias_of_expert")
        elif key in used:
            faults.append("repeated")
        else:
            used.add(key)
            yield action


def _shuffled_valid(
    places: Sequence[tuple[Episode, int]], listed: Mapping[str, Sequence[Sequence[str]]], seed: int
) -> Iterator[list[str]]:
    for episode, index in places:
        step = episode.steps[index]
        valid = listed[episode.id][index] if listed.get(episode.id) else step.admissible or ()
        others = [action for action in valid if normalise(action) != normalise(step.action)]
        random.Random(f"{seed}/{episode.id}/{index}").shuffle(others)
        yield others


def _mirrored(
    episodes: Sequence[Episode], places: Sequence[tuple[Episode, int]], seed: int
) -> Iterator[list[str]]:
    """What can be exchanged is learnt from the training episodes alone."""
    mirrors = Mirrors([episode for episode in episodes if episode.split == "train"])
    for name, own in groupby(places, lambda place: place[0].id):
        steps = list(own)
        found = mirrors.alternatives(steps[0][0], random.Random(f"{seed}/{name}"))
        yield from (found[index] for _, index in steps)


def _asked(episode: Episode, index: int, settings: PairSettings) -> State:
    """Under valid decoding the expert's action is withheld, since a trained model would take it."""
    state, expert = episode.state(index), normalise(episode.steps[index].action)
    others = tuple(action for action in state.admissible or () if normalise(action) != expert)
    return replace(state, admissible=others) if others and settings.decoding == "valid" else state


def _sampled(
    places: Sequence[tuple[Episode, int]], agent: Proposer, settings: PairSettings, journal: Journal
) -> list[list[str | None]]:
    def sample(waiting: list[tuple[Episode, int]]) -> Iterator[list[str | None]]:
        count = settings.alternatives_per_state
        with progress("Sampling alternatives", len(waiting)) as advance:
            # Consecutive states extend each other, so the sampler can share their prefixes.
            for start in range(0, len(waiting), _STATES_PER_CALL):
                states = [_asked(*at, settings) for at in waiting[start : start + _STATES_PER_CALL]]
                yield from agent.propose(states, count, settings.temperature)
                advance(len(states))

    # By content, since logs can be edited between two attempts.
    digests = {name: digest(one) for name, one in {e.id: e for e, _ in places}.items()}
    return list(journal.each(places, lambda p: (digests[p[0].id], p[1]), list[str | None], sample))
