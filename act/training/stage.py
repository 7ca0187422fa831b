"""What the loop asks of a method."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, Protocol

from act.inference.protocol import Sample
from act.training.example import Example

POLICY, VALUE = "policy", "value"
SAMPLES_LOGGED_PER_STEP = 2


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


def mean(values: Sequence[float]) -> float:
    """Returns the mean for a metric. Without any values it is NaN, which is logged as null."""
    return fmean(values) if values else math.nan


def sample_metrics(samples: Sequence[Sample]) -> dict[str, float]:
    return {
        "truncated": mean([sample.truncated for sample in samples]),
        "reply_tokens": mean([len(sample.tokens) for sample in samples]),
        "sampled_tokens": sum(len(sample.tokens) for sample in samples),
    }
