"""Data augmentation that replaces training episodes with mirrors, drawn anew at each step.

A mirror is a copy in which the values that actions copy from the text, such as the names of
objects, are exchanged for others. The agent must then read them, and cannot learn them by heart.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import groupby
from random import Random
from typing import Annotated

from pydantic import Field

from act.agents.policy import PolicyAgent
from act.config import Mark, Settings
from act.data.exchange import Exchange
from act.data.mirrors import Mirrors
from act.data.pairs import PairSet
from act.data.records import Episode, Pair, State, Step
from act.data.tool_calls import parse_calls
from act.errors import InputError
from act.inference.generators import LocalGenerator


class MirrorSettings(Settings):
    mirror: Annotated[float, Mark.INHERITED] = Field(0.0, ge=0, le=1)
    """The chance that an episode is replaced by a fresh mirror of it, each time that it is trained
    on. It is 0.8 by default if the data has `mirrored` pairs."""


class Mirroring:
    """Draws mirrors: copies of episodes in which values such as object names are swapped.

    Each depends only on the seed, the step and the episode, so a run resumes exactly.
    """

    def __init__(
        self,
        episodes: Sequence[Episode],
        labels: Iterable[tuple[str, str]],
        share: float,
        seed: int,
    ) -> None:
        """Prepares to mirror an episode with probability `share`. `labels` are (episode id, action)
        for the expert's corrections, which a mirror must keep correct too."""
        self._share, self._seed = share, seed
        self._episodes = {episode.id: episode for episode in episodes}
        self._labels: dict[str, list[Step]] = defaultdict(list)
        for name, action in labels:
            self._labels[name].append(Step("", action))
        self._mirrors = Mirrors([*map(self._labelled, episodes)] if share else ())
        if share and not any(self._mirrors.exchangeable(self._labelled(e)) for e in episodes):
            raise InputError(
                "No action of the training episodes copies a value that can be exchanged, so "
                "there is nothing to mirror. Add episodes, or train with --set mirror=0."
            )

    @classmethod
    def of(cls, data: PairSet, share: float, seed: int) -> "Mirroring":
        pairs = data.pairs_in("train")
        corrections = (p for p in pairs if data.episodes[p.episode_id].is_corrected_by(p))
        labels = ((pair.episode_id, pair.expert) for pair in corrections)
        return cls(data.episodes_in("train"), labels, share, seed)

    def _labelled(self, episode: Episode) -> Episode:
        """Returns the episode with the expert's corrections appended as extra steps, so that the
        choice of values to swap takes those actions into account too."""
        return replace(episode, steps=(*episode.steps, *self._labels.get(episode.id, ())))

    def _exchange(self, episode: Episode, step: int) -> Exchange:
        draws = Random(f"{self._seed}/mirror/{step}/{episode.id}")
        if draws.random() >= self._share:
            return Exchange()
        return self._mirrors.draw(self._labelled(episode), draws)

    def twins(self, episodes: Iterable[Episode], step: int) -> list[tuple[Episode, Exchange]]:
        """Returns each episode's augmented copy for this training step, with the swap of values
        (such as object names) that made it."""
        found = []
        for _, (episode, *repeats) in groupby(episodes, id):
            exchange = self._exchange(episode, step)
            found += [(exchange.episode(episode), exchange)] * (1 + len(repeats))
        return found

    def pairs(self, pairs: Sequence[Pair], step: int) -> list[tuple[State, Pair]]:
        """Returns each pair's state and the pair, with the values swapped for this training
        step."""
        twins = self.twins((self._episodes[pair.episode_id] for pair in pairs), step)
        return [
            (twin.state(pair.step), exchange.pair(pair))
            for pair, (twin, exchange) in zip(pairs, twins, strict=True)
        ]


def own_mistakes(
    policy: LocalGenerator, places: Sequence[tuple[tuple[Episode, Exchange], int]]
) -> list[tuple[State, Pair]]:
    """Lets the policy act in value-swapped episodes, and makes a pair to train the judge on
    wherever its action lacks a swapped value that the expert's action has.

    Each of `places` is ((swapped episode, its value swap), step index). An action that differs from
    the expert's in another way may be as good, so it makes no pair.
    """
    asked = [
        (episode, index, exchange)
        for (episode, exchange), index in places
        if exchange.values_in(episode.steps[index].action)
        and (episode.tools is None or parse_calls(episode.steps[index].action))
    ]
    if not asked:
        return []
    tokens = policy.action_tokens([episode for episode, _, _ in asked])
    states = [episode.state(index) for episode, index, _ in asked]
    actions = PolicyAgent(policy.reserving(tokens), tokens).act(states)
    found = []
    for (episode, index, exchange), state, own in zip(asked, states, actions, strict=True):
        right = episode.steps[index].action
        if own and exchange.values_in(right) - exchange.values_in(own):
            found.append((state, Pair(episode.id, index, "train", right, own, "policy")))
    return found
