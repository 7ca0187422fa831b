"""What a method declares, and what it is given."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from act.errors import InputError
from act.pairs import PairSet
from act.prompter import Prompter
from act.sampling.protocol import Sampler
from act.settings import TrainSettings
from act.training.learner import Learner
from act.training.schedule import Batches
from act.training.stage import Stage

T = TypeVar("T")


@dataclass(frozen=True)
class Workbench:
    """The data, and the policy's learner, sampler and prompter."""

    data: PairSet
    learner: Learner
    sampler: Sampler
    prompter: Prompter


@dataclass(frozen=True)
class Method:
    """`build` gets an instance of `settings`. `measures` are what `act eval` reports by default."""

    settings: type[TrainSettings]
    build: Callable[[Any, Workbench], Stage]
    measures: tuple[str, ...]


def plan(
    episodes: Iterable[Sequence[T]], settings: TrainSettings, bench: Workbench, what: str
) -> tuple[Batches[T], int]:
    """The batches of each episode's items, and the number of steps that `settings` ask for."""
    batches = Batches(
        episodes, settings.states_per_episode, settings.episodes_per_step, settings.seed
    )
    if not batches.steps_per_epoch:
        raise InputError(
            f"{bench.data.folder} has no {what} in its train split. "
            "Build it again from more episodes."
        )
    return batches, settings.steps or settings.epochs * batches.steps_per_epoch


class Stateless:
    """For a stage that the seed and the step determine."""

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        pass
