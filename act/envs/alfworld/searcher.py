"""An expert that knows the goal and where such things are kept, and must search like an agent."""

import re
from collections.abc import Callable, Collection

from act.envs.protocol import Observation

_TREATMENTS = {
    "pick_clean_then_place_in_recep": ("clean", "sinkbasin"),
    "pick_heat_then_place_in_recep": ("heat", "microwave"),
    "pick_cool_then_place_in_recep": ("cool", "fridge"),
}
# Large surfaces show many things for one step. Cabinets and drawers are many, and cost two.
_FIRST = ("countertop", "diningtable", "desk", "dresser", "sidetable", "coffeetable", "sofa", "bed")
_LAST = ("shelf", "garbagecan", "cabinet", "drawer")


class _Stuck(Exception):
    pass


class Searcher:
    """Plays in the `move` grammar. `holders` are the kinds of furniture that can hold `thing`."""

    def __init__(
        self,
        start: Observation,
        step: Callable[[str], Observation],
        thing: str,
        holders: Collection[str],
    ) -> None:
        self._seen, self._step, self._thing, self._holders = start, step, thing, holders
        self._places = sorted(re.findall(r"\ba (\w+ \d+)", start.text), key=_rank)
        self._contents: dict[str, set[str]] = {}
        self._here = ""
        self._actions: list[str] = []

    def solve(self, task_type: str, target: str) -> list[str]:
        """The actions taken, up to the win or the point of giving up. `target` may be a lamp."""
        try:
            if task_type == "look_at_obj_in_light":
                self._fetch()
                self._do(f"use {self._find(target, _FIRST)}")
                return self._actions
            destination = ""
            for _ in range(2 if task_type == "pick_two_obj_and_place" else 1):
                held = self._fetch()
                if task_type in _TREATMENTS:
                    verb, appliance = _TREATMENTS[task_type]
                    self._go(self._nearest(appliance))
                    self._do(f"{verb} {held} with {self._here}")
                destination = destination or self._nearest(target)
                self._look_in(destination)
                self._do(f"move {held} to {destination}")
                self._contents[destination] = set()
        except _Stuck:
            pass
        return self._actions

    def _fetch(self) -> str:
        name = self._find(self._thing, self._holders)
        self._do(f"take {name} from {self._here}")
        self._contents[self._here].remove(name)
        return name

    def _find(self, kind: str, likely: Collection[str]) -> str:
        """Goes to a thing of this kind: one seen before, or else the first that a search finds."""
        unseen = [place for place in self._places if place not in self._contents]
        for place in [*self._contents, *sorted(unseen, key=lambda p: _kind(p) not in likely)]:
            if place not in self._contents:
                self._look_in(place)
                listing = self._seen.text.partition("you see")[2]
                self._contents[place] = set(re.findall(r"\ba (\w+ \d+)", listing))
            if names := [name for name in self._contents[place] if _kind(name) == kind]:
                self._go(place)
                return min(names)
        raise _Stuck

    def _nearest(self, kind: str) -> str:
        for place in (self._here, *self._places):
            if _kind(place) == kind:
                return place
        raise _Stuck

    def _look_in(self, place: str) -> None:
        self._go(place)
        if self._can(f"open {place}"):
            self._do(f"open {place}")

    def _go(self, place: str) -> None:
        if place != self._here:
            # Two pieces of furniture can share a location, and no step leads between them.
            self._do(f"go to {place}" if self._can(f"go to {place}") else f"examine {place}")
            self._here = place

    def _can(self, action: str) -> bool:
        return action in (self._seen.admissible or ())

    def _do(self, action: str) -> None:
        if self._seen.done or not self._can(action):
            raise _Stuck
        self._actions.append(action)
        self._seen = self._step(action)


def _kind(name: str) -> str:
    return name.partition(" ")[0]


def _rank(place: str) -> tuple[int, str, int]:
    kind, number = place.split()
    order = (*_FIRST, "", *_LAST)
    return order.index(kind if kind in order else ""), kind, int(number)
