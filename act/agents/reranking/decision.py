"""What an agent weighed at one step, and the rule that it chooses by."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from act.data.records import State


@dataclass(frozen=True, slots=True)
class Candidate:
    """`prior` is log π. `note` is the imagined future or the judge's reasoning behind `q`."""

    action: str
    prior: float
    q: float | None = None
    note: str = ""


@dataclass(frozen=True, slots=True)
class Options:
    """Candidates, likeliest first. `reflection` is on the step before.

    `tokens` are those that local models read or wrote for them, each shared token once a model.
    """

    candidates: tuple[Candidate, ...]
    tokens: int = 0
    reflection: str = ""

    def within(self, reach: float) -> "Options":
        """Only the candidates whose log π is no further than this behind the first's."""
        near = (one for one in self.candidates if self.candidates[0].prior - one.prior <= reach)
        return replace(self, candidates=tuple(near))


class Assessor(Protocol):
    def assess(self, cases: Sequence[tuple[State, Options]]) -> list[Options]:
        """The same candidates with their `q`, and its own tokens added."""


def choose(candidates: Sequence[Candidate], alpha: float, prior: bool = True) -> str | None:
    """The action with the highest log π + αQ, or without `prior` the highest Q.

    A tie goes to the earlier candidate.
    """

    def worth(candidate: Candidate) -> float:
        return prior * candidate.prior + alpha * (candidate.q or 0)

    return max(candidates, key=worth).action if candidates else None
