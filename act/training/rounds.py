"""SFT in rounds: the agent plays, its episodes are labelled, and it learns from all so far."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, TypeAdapter, model_validator

from act.agents.decoding import Decoding
from act.agents.policy import PolicyAgent
from act.agents.rollout import ENVIRONMENT_FAILURE, collect_rollouts
from act.config.settings import JointSettings, Simulators, TrainSettings, ValidationSettings
from act.data.pairs import PairSet
from act.data.records import Episode, Pair, State
from act.envs import Env, Task
from act.errors import InputError, SimulatorError
from act.judges import direct
from act.training.losses import judging_examples, sft_examples
from act.training.method import TrainContext
from act.training.mirroring import Mirroring, MirrorSettings
from act.training.schedule import Batches
from act.training.stage import Update


class RoundSettings(TrainSettings, ValidationSettings, JointSettings, MirrorSettings):
    """The settings of a stage with rounds. Decoding also applies to its training play."""

    rounds: int = Field(4, ge=1, le=10_000)
    """How often the agent plays. `steps`, if given, is the length of the whole run instead."""
    episodes_per_round: PositiveInt = 64
    """How many of the simulator's training tasks a round plays, demonstrated or not."""
    rounds_played: NonNegativeInt = 0
    """For a stage that continues another: how many rounds of tasks to skip, so that it gets new
    ones."""
    steps_per_round: PositiveInt = 100
    """How many updates follow each round of play."""
    temperature: PositiveFloat = 1.0
    """The temperature of play under free decoding. Constrained decoding is greedy, except in a
    second try."""
    simulators: Simulators = 8
    """How many episodes are played side by side."""

    @model_validator(mode="after")
    def _is_measured(self) -> Self:
        if not self.eval_every:
            self.require_defaults(
                ("eval_episodes", "eval_metric", "keep_best"), "without eval_every"
            )
        self.require_defaults(["epochs"], "here. Set rounds and steps_per_round")
        return self

    def _defaults(self, small: bool) -> dict[str, Any]:
        return {"episodes_per_step": 1, "learning_rate": 5e-4} if small else {}


@dataclass(frozen=True)
class Lesson:
    """An episode, and for each of its states the action to learn, or None.

    `rejected` has, by step, an action that the agent took there and that proved worse.
    """

    episode: Episode
    actions: tuple[str | None, ...]
    rejected: dict[int, str] = field(default_factory=dict)

    @classmethod
    def of(cls, episode: Episode, rejected: Mapping[int, str] | None = None) -> "Lesson":
        actions = tuple(None if step.masked else step.action for step in episode.steps)
        return cls(episode, actions, dict(rejected or {}))

    def pair(self, step: int) -> Pair:
        both = str(self.actions[step]), self.rejected[step]
        return Pair(self.episode.id, step, "train", *both, "policy")


def _shown(data: PairSet, episode: Episode) -> Lesson:
    expert = {index: one.steps[index].action for one, index in data.targets(episode)}
    worse = {i: pair.alternative for i in expert for pair in data.pairs_at(episode.id, i)[:1]}
    return Lesson(episode, tuple(map(expert.get, range(len(episode.steps)))), worse)


_LESSONS = TypeAdapter(list[Lesson])


class Rounds(ABC):
    """Alternates play and SFT. It keeps training on the demonstrations, lest they be forgotten."""

    def __init__(self, settings: RoundSettings, context: TrainContext, name: str) -> None:
        self.settings, self.context = settings, context
        self.pool = context.simulators(settings.simulators, name)
        self._demonstrations = [_shown(context.data, e) for e in context.data.episodes_in("train")]
        tasks = context.training_tasks(self.pool)
        if not (tasks and self._demonstrations):
            raise InputError(f"{name} needs training tasks and episodes. Build the pairs again.")
        context.renderer.require_steps_fit(context.data.episodes_in("train"))
        self._tasks = Batches(
            ([task] for task in tasks), 1, settings.episodes_per_round, settings.seed
        )
        self.steps = settings.steps or settings.rounds * settings.steps_per_round
        self.steps_per_round = settings.steps_per_round
        if not settings.mirror:
            context.learner.model.expect_repeats()
        self.decoding = Decoding.of(dict(settings))
        self.lessons: list[Lesson] = []
        self._batches: Batches[tuple[Lesson, int, str]] | None = None
        self._mirroring = self._mirroring_of(self._demonstrations)

    @abstractmethod
    def lesson(self, env: Env, task: Task, episode: Episode) -> Lesson | None:
        """Returns what to learn from an episode that the agent played. It may use the simulator."""

    def second_tries(
        self, tasks: Sequence[Task], episodes: Sequence[Episode], number: int
    ) -> list[Episode]:
        """Returns more episodes to learn from, once the round's tasks have been played."""
        return []

    def keep(self, lessons: Sequence[Lesson]) -> dict[str, float]:
        """Adds a round's lessons, and returns what is to be logged about them."""
        self.lessons += lessons
        return {}

    def state_dict(self) -> dict[str, Any]:
        return {"lessons": _LESSONS.dump_python(self.lessons, mode="json")}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.lessons = _LESSONS.validate_python(state["lessons"])

    def updates(self, step: int) -> Iterator[Update]:
        settings = self.settings
        number, within = divmod(step, settings.steps_per_round)
        metrics = {} if within else self._play(number)
        if self._batches is None or not within:
            lessons = [*self._demonstrations, *self.lessons]
            places = (
                [(one, i, action) for i, action in enumerate(one.actions) if action]
                for one in lessons
            )
            sizes = settings.states_per_episode, settings.episodes_per_step
            self._batches = Batches(places, *sizes, settings.seed + number)
            self._mirroring = self._mirroring_of(lessons)
        batch, renderer = self._batches.at(within), self.context.renderer
        twins = self._mirroring.twins((one.episode for one, _, _ in batch), step)
        replies, cases = [], []
        for (one, i, action), (twin, exchange) in zip(batch, twins, strict=True):
            replies.append(renderer.demonstration(twin.state(i), exchange(action)))
            if settings.judge_weight and i in one.rejected:
                cases.append((twin.state(i), exchange.pair(one.pair(i))))
        judging = judging_examples(direct.JUDGE, renderer, cases, settings.judge_weight)
        if settings.judge_weight:
            metrics["judged_pairs"] = len(judging)
        yield Update(sft_examples(replies) + judging, metrics=metrics)

    def _mirroring_of(self, lessons: Sequence[Lesson]) -> Mirroring:
        labels = (
            (one.episode.id, action)
            for one in lessons
            for action, step in zip(one.actions, one.episode.steps, strict=True)
            if action and action != step.action
        )
        episodes = [one.episode for one in lessons]
        return Mirroring(episodes, labels, self.settings.mirror, self.settings.seed)

    def _play(self, number: int) -> dict[str, float]:
        tasks = {task.id: task for task in self._tasks.at(self.settings.rounds_played + number)}
        episodes = self.played([*tasks.values()], f"round/{number}")
        if not episodes:
            raise SimulatorError("The simulator failed in every episode of this round.")
        again = self.second_tries([*tasks.values()], episodes, number)

        def work(env: Env, episode: Episode) -> Lesson | None:
            try:
                return self.lesson(env, tasks[episode.id], episode)
            except SimulatorError:
                return None

        lessons = [one for one in self.pool.each(work, [*episodes, *again]) if one]
        return {
            "reward": fmean(episode.score for episode in episodes),
            "success": fmean(episode.success for episode in episodes),
            "played_steps": sum(len(episode.steps) for episode in (*episodes, *again)),
            "environment_failures": len(tasks) - len(episodes),
            "lessons": len(lessons),
            **self.keep(lessons),
        }

    def played(self, tasks: Sequence[Task], name: str, sample: bool = False) -> list[Episode]:
        """Plays each task once, leaving out those where the simulator fails. `name` is a seed.

        Constrained decoding is greedy unless `sample` is given.
        """
        settings, policy = self.settings, self.context.policy
        tokens = policy.action_tokens(self.context.data.episodes_in("train"))
        if self.decoding.is_free:
            seed = f"{settings.seed}/{name}"
            drawn = self.context.play(
                self.pool, tasks, seed=seed, max_tokens=tokens, temperature=settings.temperature
            )
            return [one.episode for one in drawn]
        agent = PolicyAgent(policy.reserving(tokens), tokens, settings.seed, decoding=self.decoding)
        live, temperature = agent.live(), settings.temperature if sample else 0

        def decide(states: Sequence[State]) -> list[tuple[str | None, None]]:
            return [(action, None) for (action,) in live.propose(states, 1, temperature)]

        played = (episode for episode, _ in collect_rollouts(decide, self.pool, tasks, "train"))
        return [one for one in played if one.end_reason != ENVIRONMENT_FAILURE]
