"""A replay buffer that draws a transition more often the worse it was predicted."""

import random
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pydantic import TypeAdapter

from act.data.records import Episode, State

# So that a transition that is predicted perfectly can still come back.
_LEAST_PRIORITY = 0.01


@dataclass(frozen=True)
class _Entry:
    episode: Episode
    priorities: list[float]


@dataclass(frozen=True)
class Transition:
    _entry: _Entry
    step: int

    @property
    def episode(self) -> Episode:
        return self._entry.episode

    @property
    def state(self) -> State:
        return self.episode.state(self.step)

    @property
    def action(self) -> str:
        return self.episode.steps[self.step].action

    @property
    def following(self) -> State | None:
        """The next state, or None after an episode's last action, however the episode ended."""
        return (
            self.episode.state(self.step + 1) if self.step + 1 < len(self.episode.steps) else None
        )

    @property
    def is_final(self) -> bool:
        """Whether this action ended the episode.

        It is False if the episode ended only because the agent's next reply named no action.
        """
        return self.following is None and self.episode.end_reason != "no_action"

    @property
    def priority(self) -> float:
        return self._entry.priorities[self.step]

    def prioritise(self, loss: float) -> None:
        self._entry.priorities[self.step] = max(_LEAST_PRIORITY, loss)


_ENTRIES = TypeAdapter(deque[_Entry])


class ReplayBuffer:
    """Holds whole episodes, and forgets the oldest beyond `capacity` transitions."""

    def __init__(self, capacity: int, exponent: float) -> None:
        self._capacity, self._exponent = capacity, exponent
        self._entries: deque[_Entry] = deque()

    def __len__(self) -> int:
        return sum(len(entry.priorities) for entry in self._entries)

    def add(self, episodes: Sequence[Episode]) -> list[Transition]:
        """Adds episodes, and returns their transitions, which get the highest priority so far."""
        top = max((max(entry.priorities) for entry in self._entries), default=1.0)
        added = [
            _Entry(episode, [top] * len(episode.steps)) for episode in episodes if episode.steps
        ]
        self._entries += added
        size = len(self)
        while size > self._capacity and len(self._entries) > 1:
            size -= len(self._entries.popleft().priorities)
        return [Transition(entry, step) for entry in added for step in range(len(entry.priorities))]

    def sample(self, count: int, window: int, draws: random.Random) -> list[Transition]:
        """Draws `count` transitions in proportion to priority ** exponent, plus their neighbours.

        Episodes are cut into blocks of `window` consecutive steps, which share prompt tokens. The
        result has every transition of each block that was hit, once.
        """
        places = [(i, j) for i, e in enumerate(self._entries) for j in range(len(e.priorities))]
        weights = [p**self._exponent for entry in self._entries for p in entry.priorities]
        drawn = draws.choices(places, weights, k=count) if places else []
        return [
            Transition(self._entries[index], step)
            for index, start in sorted({(i, j - j % window) for i, j in drawn})
            for step in range(len(self._entries[index].priorities))[start : start + window]
        ]

    def dump(self) -> Any:
        return _ENTRIES.dump_python(self._entries, mode="json")

    def load(self, dumped: Any) -> None:
        self._entries = _ENTRIES.validate_python(dumped)
