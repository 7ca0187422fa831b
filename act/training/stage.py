"""What the loop asks of a method."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from act.training.example import Example

POLICY, VALUE = "policy", "value"


@dataclass(frozen=True)
class Update:
    """One optimiser step for the learner of `role`. `metrics` and `samples` are only logged.

    A stage whose phases need schedules of their own gives the `learning_rate`.
    """

    examples: Sequence[Example]
    role: str = POLICY
    metrics: Mapping[str, float] = field(default_factory=dict)
    samples: Sequence[Mapping[str, Any]] = ()
    learning_rate: float | None = None


class Stage(Protocol):
    """Turns data and samples into examples. Its randomness depends on the seed and step alone."""

    steps: int

    def updates(self, step: int) -> Iterator[Update]:
        """Each update is applied before the next is asked for. `step` counts from 0."""

    def state_dict(self) -> dict[str, Any]:
        """What resuming needs besides the learners, as JSON values."""

    def load_state_dict(self, state: Mapping[str, Any]) -> None: ...


class Stateless:
    """For a stage that the seed and the step determine."""

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        pass
