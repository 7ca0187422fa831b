"""What a method declares, and what it is given."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import groupby
from typing import Any, TypeVar

from act.envs.pool import EnvPool, open_pool
from act.errors import InputError
from act.pairs import PairSet
from act.prompter import Prompter
from act.prompts import Judge
from act.records import Episode, Pair
from act.sampling.protocol import Sampler
from act.settings import TrainSettings
from act.training.learner import Learner
from act.training.schedule import Batches
from act.training.stage import Stage

T = TypeVar("T")


@dataclass(frozen=True)
class Workbench:
    """The data, and the policy's learner, sampler and prompter. `held` closes with the run."""

    data: PairSet
    learner: Learner
    sampler: Sampler
    prompter: Prompter
    held: ExitStack

    def simulators(self, count: int, user: str) -> EnvPool:
        if self.data.env is None:
            raise InputError(
                f"{user} needs a simulator, and {self.data.folder} names none. "
                "Build the pairs with --env."
            )
        return self.held.enter_context(open_pool(self.data.env, self.data.env_options, count))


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


def plan_states(
    settings: TrainSettings, bench: Workbench, think: bool = False
) -> tuple[Batches[tuple[Episode, int]], int]:
    episodes = bench.data.episodes_in("train")
    bench.prompter.require_steps_fit(episodes, think)
    places = ([(episode, i) for i in episode.targets()] for episode in episodes)
    return plan(places, settings, bench, "episodes")


def plan_pairs(
    settings: TrainSettings, bench: Workbench, judge: Judge | None = None
) -> tuple[Batches[Pair], int]:
    pairs = bench.data.pairs_in("train")
    if judge:
        bench.prompter.require_pairs_fit(bench.data.episodes, pairs, judge)
    by_episode = (list(group) for _, group in groupby(pairs, lambda pair: pair.episode_id))
    return plan(by_episode, settings, bench, "pairs")


class Stateless:
    """For a stage that the seed and the step determine."""

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        pass
