"""Which actions an agent may take in a state: the settings `decoding` and `avoid_repeats`."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from act.data.records import State, normalise

DECODED_METRICS = ("success", "score", "action_accuracy")


@dataclass(frozen=True)
class Decoding:
    valid: bool = False
    avoid_repeats: bool = False

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> "Decoding":
        """Settings that were stored without these keys mean free decoding."""
        return cls(settings.get("decoding") == "valid", bool(settings.get("avoid_repeats")))

    @property
    def is_free(self) -> bool:
        return not (self.valid or self.avoid_repeats)

    @property
    def label(self) -> str:
        return ("valid" if self.valid else "free") + (", no repeats" if self.avoid_repeats else "")

    def labelled(self, rows: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
        """Result rows, with this decoding named in those that depend on it."""
        return [r | {"decoding": self.label} if r["metric"] in DECODED_METRICS else r for r in rows]

    def barred(self, state: State) -> list[str]:
        """The actions already taken where the agent saw just what it sees now."""
        now = state.observation, state.admissible
        earlier = state.history if self.avoid_repeats else ()
        return [s.action for s in earlier if s.action and (s.observation, s.admissible) == now]

    def allowed(self, state: State) -> list[str]:
        """The actions to choose among, or none if the choice is free.

        If every valid action has been tried, all are allowed again.
        """
        valid = list(state.admissible or ()) if self.valid else []
        barred = set(map(normalise, self.barred(state)))
        return [a for a in valid if not barred or normalise(a) not in barred] or valid

    def permits(self, state: State, action: str) -> bool:
        if allowed := self.allowed(state):
            return action in allowed or normalise(action) in map(normalise, allowed)
        return normalise(action) not in map(normalise, self.barred(state))
