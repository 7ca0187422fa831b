"""`matched` alternatives: expert actions of other episodes that no shortcut tells apart."""

import random
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from act.records import Episode, normalise
from act_data_builders.aliases import Canonical, is_alias, words

Place = tuple[str, int]
"""An episode's id, and a step of it."""

# Bounding the search for each state keeps the whole linear in the steps.
_TRIES = 48


@dataclass(slots=True, eq=False)
class _Slot:
    """One state, as a receiver of alternatives and as a giver of its expert's action."""

    episode: Episode
    step: int
    key: str
    first_taken: dict[str, int]
    endorsed: set[str]
    """What experts did wherever the goal and the observation were these."""
    received: dict[str, str] = field(default_factory=dict)

    @property
    def action(self) -> str:
        return self.episode.steps[self.step].action

    def has_taken(self, key: str) -> bool:
        return self.first_taken.get(key, self.step) < self.step

    def admits(self, key: str) -> bool | None:
        admissible = self.episode.steps[self.step].admissible
        return None if admissible is None else key in map(normalise, admissible)


def match(
    episodes: Iterable[Episode],
    count: int,
    seed: int,
    canonical: Canonical = normalise,
    skip: frozenset[Place] = frozenset(),
) -> dict[Place, list[str]]:
    """Up to `count` alternatives for each state that is not in `skip`.

    States swap actions wherever they can. A swap makes each action the better one once and the
    worse one once, so nothing about the actions alone can predict the label.
    """
    found: dict[Place, list[str]] = {}
    for key, slots in _buckets(episodes, skip).items():
        # A generator for each bucket keeps one split's pairs independent of the other splits.
        draw = random.Random(f"{seed}/{key}")
        if len({slot.key for slot in slots}) > 1:
            for wanted in range(1, count + 1):
                _swap([slot for slot in slots if len(slot.received) < wanted], draw, canonical)
            for slot in slots:
                _borrow(slot, slots, count, draw, canonical)
        found |= {(slot.episode.id, slot.step): list(slot.received.values()) for slot in slots}
    return found


def _buckets(episodes: Iterable[Episode], skip: frozenset[Place]) -> dict[object, list[_Slot]]:
    """States by split and verb, and by whether their action was taken before and is admissible."""
    buckets: dict[object, list[_Slot]] = defaultdict(list)
    endorsed: dict[tuple[str, str, str], set[str]] = defaultdict(set)
    for episode in episodes:
        first_taken: dict[str, int] = {}
        for index, step in enumerate(episode.steps):
            key = normalise(step.action)
            first_taken.setdefault(key, index)
            here = endorsed[episode.split, episode.goal, step.observation]
            here.add(key)
            if (episode.id, index) not in skip:
                slot = _Slot(episode, index, key, first_taken, here)
                bucket = (episode.split, words(key)[:1], slot.has_taken(key), slot.admits(key))
                buckets[bucket].append(slot)
    return buckets


def _swap(waiting: list[_Slot], draw: random.Random, canonical: Canonical) -> None:
    draw.shuffle(waiting)
    while waiting:
        slot = waiting.pop()
        for index in _sample(len(waiting), draw):
            other = waiting[index]
            if _suits(slot, other, canonical) and _suits(other, slot, canonical):
                slot.received[other.key], other.received[slot.key] = other.action, slot.action
                waiting[index] = waiting[-1]
                waiting.pop()
                break


def _borrow(
    slot: _Slot, givers: Sequence[_Slot], count: int, draw: random.Random, canonical: Canonical
) -> None:
    for index in _sample(len(givers), draw):
        if len(slot.received) >= count:
            return
        if _suits(slot, givers[index], canonical):
            slot.received[givers[index].key] = givers[index].action


def _sample(size: int, draw: random.Random) -> Iterator[int]:
    if size <= _TRIES:
        yield from draw.sample(range(size), size)
    else:
        yield from (draw.randrange(size) for _ in range(_TRIES))


def _suits(slot: _Slot, giver: _Slot, canonical: Canonical) -> bool:
    """Whether the giver's action looks like the expert's here, and can be presumed worse."""
    admissible = slot.episode.steps[slot.step].admissible
    return (
        giver.key not in slot.endorsed
        and giver.key not in slot.received
        and giver.episode is not slot.episode
        and slot.has_taken(giver.key) == slot.has_taken(slot.key)
        and slot.admits(giver.key) == slot.admits(slot.key)
        and not is_alias(slot.key, giver.key, admissible, canonical)
        and not _is_free_choice(slot, giver)
    )


def _is_free_choice(slot: _Slot, giver: _Slot) -> bool:
    """Whether experts at one type of task chose two things in view, and the goal names neither.

    Asked for any animal, one expert takes the dove and another the frog beside it.
    """
    if slot.episode.task != giver.episode.task:
        return False
    mine, theirs = set(words(slot.key)), set(words(giver.key))
    differing = mine ^ theirs
    observation = slot.episode.steps[slot.step].observation.lower()
    # Substring tests settle most cases without splitting a long observation into words.
    if not differing or not all(word in observation for word in differing):
        return False
    goal = set(words(slot.episode.goal))
    named = any(own and own <= goal for own in (mine - theirs, theirs - mine))
    return not named and differing <= set(words(observation))
