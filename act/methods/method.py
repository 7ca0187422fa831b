"""What a method declares, and what it is given."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any, TypeVar

from act.data import PAIRS, Data
from act.envs import Task
from act.envs.pool import EnvPool, open_pool
from act.errors import InputError
from act.pairs import PairSet
from act.prompter import Prompter
from act.prompts import Judge
from act.questions.checking import Checker
from act.questions.folder import QuestionSet
from act.questions.question import Question
from act.records import Episode, Pair
from act.sampling.protocol import Sampler
from act.settings import CheckSettings, TrainSettings
from act.speakers import LocalSpeaker, Speaker, open_speaker
from act.training.learner import Learner
from act.training.schedule import Batches
from act.training.stage import POLICY, VALUE, Stage

T = TypeVar("T")


@dataclass(frozen=True)
class Workbench:
    """The data, and the policy's learner, sampler and prompter. `held` closes with the run.

    `folder` is the run's, and exists from the first update on. `value_learner` is there for a
    method that asks for one.
    """

    source: Data
    learner: Learner
    sampler: Sampler
    prompter: Prompter
    held: ExitStack
    folder: Path
    value_learner: Learner | None = None

    @property
    def learners(self) -> dict[str, Learner]:
        return {POLICY: self.learner} | ({VALUE: self.value_learner} if self.value_learner else {})

    @property
    def data(self) -> PairSet:
        assert isinstance(self.source, PairSet)
        return self.source

    @property
    def questions(self) -> QuestionSet:
        assert isinstance(self.source, QuestionSet)
        return self.source

    @property
    def policy(self) -> LocalSpeaker:
        """The model being trained, asked in text."""
        return LocalSpeaker(self.learner.model, self.sampler, self.prompter)

    def speaker(self, name: str | None, settings: TrainSettings) -> Speaker:
        """A frozen model, or without a name the policy."""
        return self.held.enter_context(open_speaker(name, settings)) if name else self.policy

    def checker(self, settings: CheckSettings) -> Checker:
        checker = Checker(self.questions.checker, settings.checker_seconds)
        return self.held.enter_context(closing(checker))

    def simulators(self, count: int, user: str) -> EnvPool:
        if self.data.env is None:
            raise InputError(
                f"{user} needs a simulator, and {self.data.folder} names none. "
                "Build the pairs with --env."
            )
        return self.held.enter_context(open_pool(self.data.env, self.data.env_options, count))


@dataclass(frozen=True)
class Method:
    """`build` gets an instance of `settings`, and a data folder of one of the `kinds`.

    `measures` are what `act eval` reports by default on pairs.
    """

    settings: type[TrainSettings]
    build: Callable[[Any, Workbench], Stage]
    measures: tuple[str, ...] = ()
    kinds: tuple[str, ...] = (PAIRS,)
    needs_values: Callable[[Any], bool] = lambda _settings: False


def plan(
    episodes: Iterable[Sequence[T]], settings: TrainSettings, bench: Workbench, what: str
) -> tuple[Batches[T], int]:
    """The batches of each episode's items, and the number of steps that `settings` ask for."""
    batches = Batches(
        episodes, settings.states_per_episode, settings.episodes_per_step, settings.seed
    )
    if not batches.steps_per_epoch:
        raise InputError(
            f"{bench.source.folder} has no {what} in its train split. "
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


def plan_tasks(
    settings: TrainSettings, bench: Workbench, pool: EnvPool
) -> tuple[Batches[Task], int]:
    """As many of the simulator's training tasks as the data has episodes."""
    tasks = pool.envs[0].tasks("train")[: len(bench.data.episodes_in("train"))]
    return plan(([task] for task in tasks), settings, bench, "tasks")


def plan_questions(settings: TrainSettings, bench: Workbench) -> tuple[Batches[Question], int]:
    """A question is an episode of one step."""
    return plan(([q] for q in bench.questions.questions_in("train")), settings, bench, "questions")


class Stateless:
    """For a stage that the seed and the step determine."""

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        pass
