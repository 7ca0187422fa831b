"""What an agent weighed at one step, and the rule that it chooses by."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from act.data.records import State


@dataclass(frozen=True, slots=True)
class Candidate:
    """A proposed action, with the policy's log-probability `prior` and the critic's value `q`.

    `note` holds the imagined future or the judge's reasoning that led to `q`.
    """

    action: str
    prior: float
    q: float | None = None
    note: str = ""


@dataclass(frozen=True, slots=True)
class Options:
    """The candidates at one step, likeliest first, and any `reflection` on the step before.

    `tokens` are those that local models read or wrote for them, each shared token once a model.
    """

    candidates: tuple[Candidate, ...]
    tokens: int = 0
    reflection: str = ""

    def within(self, reach: float) -> "Options":
        """Keeps the candidates whose log π is within `reach` of the likeliest one's."""
        near = (one for one in self.candidates if self.candidates[0].prior - one.prior <= reach)
        return replace(self, candidates=tuple(near))


class Assessor(Protocol):
    def assess(self, cases: Sequence[tuple[State, Options]]) -> list[Options]:
        """Fills in each candidate's `q`, and adds the tokens that this took to `tokens`."""


def choose(candidates: Sequence[Candidate], alpha: float, prior: bool = True) -> str | None:
    """Returns the action with the highest log π + αQ, or without `prior` the highest Q.

    A tie goes to the earlier candidate.
    """

    def worth(candidate: Candidate) -> float:
        value = alpha * (candidate.q or 0)
        return candidate.prior + value if prior else value

    return max(candidates, key=worth).action if candidates else None
