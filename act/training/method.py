"""What a method declares, and what it is given."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import Any, TypeVar

from act.config.settings import CheckSettings, TrainSettings
from act.data.folders import PAIRS, Data
from act.data.pairs import PairSet
from act.data.questions.folder import QuestionSet
from act.data.questions.question import Question
from act.data.records import Episode, Pair
from act.envs import Task
from act.envs.pool import EnvPool, open_pool
from act.errors import InputError
from act.inference.generators import LocalGenerator, TextGenerator
from act.inference.loading import open_generator
from act.inference.protocol import Sampler
from act.prompts.messages import Judge
from act.prompts.renderer import Renderer
from act.rewards.verifier import Verifier
from act.training.learner import Learner
from act.training.schedule import Batches
from act.training.stage import POLICY, VALUE, Stage

T = TypeVar("T")


@dataclass(frozen=True)
class TrainContext:
    """The data, and the policy's learner, sampler and renderer. `held` closes with the run.

    `folder` is the run's, and exists from the first update on. `value_learner` is there for a
    method that asks for one.
    """

    source: Data
    learner: Learner
    sampler: Sampler
    renderer: Renderer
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
    def policy(self) -> LocalGenerator:
        """The model being trained, asked in text."""
        return LocalGenerator(self.learner.model, self.sampler, self.renderer)

    def reserving(self, reply_tokens: int) -> "TrainContext":
        """One whose prompts leave room in the model's context for replies this long."""
        return replace(self, renderer=self.renderer.reserving(reply_tokens))

    def generator(self, name: str | None, settings: TrainSettings) -> TextGenerator:
        """A frozen model, or without a name the policy."""
        return self.held.enter_context(open_generator(name, settings)) if name else self.policy

    def checker(self, settings: CheckSettings) -> Verifier:
        checker = Verifier(self.questions.checker, settings.checker_seconds)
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
    build: Callable[[Any, TrainContext], Stage]
    measures: tuple[str, ...] = ()
    kinds: tuple[str, ...] = (PAIRS,)
    needs_values: Callable[[Any], bool] = lambda _settings: False


def plan(
    episodes: Iterable[Sequence[T]], settings: TrainSettings, context: TrainContext, what: str
) -> tuple[Batches[T], int]:
    """The batches of each episode's items, and the number of steps that `settings` ask for."""
    batches = Batches(
        episodes, settings.states_per_episode, settings.episodes_per_step, settings.seed
    )
    if not batches.steps_per_epoch:
        raise InputError(
            f"{context.source.folder} has no {what} in its train split. "
            "Build it again from more episodes."
        )
    return batches, settings.steps or settings.epochs * batches.steps_per_epoch


def plan_states(
    settings: TrainSettings, context: TrainContext, think: bool = False
) -> tuple[Batches[tuple[Episode, int]], int]:
    episodes = context.data.episodes_in("train")
    context.renderer.require_steps_fit(episodes, think)
    places = ([(episode, i) for i in episode.targets()] for episode in episodes)
    return plan(places, settings, context, "episodes")


def plan_pairs(
    settings: TrainSettings, context: TrainContext, judge: Judge | None = None
) -> tuple[Batches[Pair], int]:
    pairs = context.data.pairs_in("train")
    if judge:
        context.renderer.require_pairs_fit(context.data.episodes, pairs, judge)
    by_episode = (list(group) for _, group in groupby(pairs, lambda pair: pair.episode_id))
    return plan(by_episode, settings, context, "pairs")


def plan_tasks(
    settings: TrainSettings, context: TrainContext, pool: EnvPool
) -> tuple[Batches[Task], int]:
    """As many of the simulator's training tasks as the data has episodes."""
    tasks = pool.envs[0].tasks("train")[: len(context.data.episodes_in("train"))]
    return plan(([task] for task in tasks), settings, context, "tasks")


def plan_questions(settings: TrainSettings, context: TrainContext) -> tuple[Batches[Question], int]:
    """A question is an episode of one step."""
    return plan(
        ([q] for q in context.questions.questions_in("train")), settings, context, "questions"
    )


class Stateless:
    """For a stage that the seed and the step determine."""

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        pass
