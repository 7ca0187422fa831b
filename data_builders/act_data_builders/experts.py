"""Expert episodes from an environment: replayed, cut at `done`, pruned and verified."""

import random
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from act.data.records import SPLITS, Episode, Split, Step
from act.envs import Demonstrator, Env, Task
from act.envs.checked import tools_of
from act.envs.pool import EnvPool
from act.errors import InputError, SimulatorError
from act.runtime.console import progress
from act.runtime.journal import Journal
from act_data_builders.hints import Lister, Pruner
from act_data_builders.settings import PairSettings

# So many failures in a row mean a broken simulator, and not an unlucky task.
_ERRORS_IN_A_ROW = 5
# Valid lists run to thousands. These few beyond K stand in for any that are dropped later.
_SPARE_ACTIONS = 8


@dataclass(frozen=True)
class Replay:
    """`listed` has a sample of valid actions for each step, if a `Lister` was asked for them."""

    episode: Episode
    listed: list[Sequence[str]]
    idle: set[int]
    after_done: int
    removed: int


@dataclass
class Experts:
    episodes: list[Episode] = field(default_factory=list)
    listed: dict[str, list[Sequence[str]]] = field(default_factory=dict)
    dropped_episodes: Counter[str] = field(default_factory=Counter)
    dropped_steps: Counter[str] = field(default_factory=Counter)
    idle_steps_kept: int = 0
    failures: dict[str, str] = field(default_factory=dict)
    """What went wrong, by task id."""

    def add(self, task: Task, result: Replay | SimulatorError) -> bool:
        """Keeps a won episode, or counts why there is none."""
        if isinstance(result, SimulatorError):
            self.dropped_episodes["simulator_error"] += 1
            self.failures[task.id] = str(result)
            return False
        if not result.episode.success:
            self.dropped_episodes["expert_failed"] += 1
            self.failures[task.id] = f"The expert scored {result.episode.score:g}."
            if result.episode.score >= 1:
                self.failures[task.id] += " But its last action did not end the episode as a win."
            return False
        self.episodes.append(result.episode)
        self.listed[task.id] = result.listed
        self.dropped_steps += Counter(after_done=result.after_done, did_nothing=result.removed)
        self.idle_steps_kept += len(result.idle)
        return True


def tasks_by_split(env: Env, name: str | None) -> dict[Split, list[Task]]:
    """Refuses a simulator that would be tested on variants of its training problems."""
    tasks = {split: list(env.tasks(split)) for split in SPLITS}
    trained = {task.group for task in tasks["train"]} - {""}
    for split in SPLITS[1:]:
        if shared := next((task for task in tasks[split] if task.group in trained), None):
            raise InputError(
                f"{name} has tasks of the group {shared.group!r} in both train and {split}, so "
                "that problem is not held out. Keep each group in one split."
            )
    return tasks


def collect_experts(pool: EnvPool, settings: PairSettings, journal: Journal) -> Experts:
    """Plays each split's first tasks. One that fails is replaced by the next in the list."""
    tasks = tasks_by_split(pool.envs[0], settings.env)
    ids = Counter(task.id for split in SPLITS for task in tasks[split])
    if repeated := [name for name, count in ids.items() if count > 1]:
        raise InputError(
            f"{settings.env} lists the task {repeated[0]!r} twice. Make ids unique over all splits."
        )
    wanted = {split: len(tasks[split][: settings.episodes_for(split)]) for split in SPLITS}

    def play(split: Split, env: Env, task: Task) -> Replay | SimulatorError:
        try:
            return demonstrate(env, task, split, settings)
        except SimulatorError as error:
            return error

    experts, errors = Experts(), 0
    with progress("Expert episodes", sum(wanted.values())) as advance:
        for split in SPLITS:
            waiting, missing = tasks[split], wanted[split]
            while missing and waiting:
                batch, waiting = waiting[:missing], waiting[missing:]
                work = partial(pool.each, partial(play, split))
                results = journal.each(batch, lambda task: task, Replay, work, keep=_won)
                for task, result in zip(batch, results, strict=True):
                    errors = errors + 1 if isinstance(result, SimulatorError) else 0
                    if errors == min(_ERRORS_IN_A_ROW, len(ids)):
                        raise SimulatorError(f"{errors} tasks failed in a row. The last: {result}")
                    if experts.add(task, result):
                        missing -= 1
                        advance(note=split)
            if missing:
                advance(missing)
    return experts


def _won(result: Replay | SimulatorError) -> bool:
    return isinstance(result, Replay) and result.episode.success


def demonstrate(env: Env, task: Task, split: Split, settings: PairSettings) -> Replay:
    """The expert's episode, without its idle steps if it still wins without them."""
    assert isinstance(env, Demonstrator)
    actions = list(env.expert(task))
    replay = partial(_replay, env, task, split, settings)
    best = replay(actions, env.is_needless if isinstance(env, Pruner) else None)
    if best.removed and not best.episode.success:
        return replay(actions, None)
    if best.idle and best.episode.success:
        steps = enumerate(best.episode.steps)
        shorter = replay([step.action for index, step in steps if index not in best.idle], None)
        if shorter.episode.success:
            removed = best.removed + len(best.idle)
            return replace(
                shorter, removed=removed, after_done=best.after_done + shorter.after_done
            )
    return best


def _replay(
    env: Env,
    task: Task,
    split: Split,
    settings: PairSettings,
    actions: Sequence[str],
    skip: Callable[[str], bool] | None,
) -> Replay:
    draw = random.Random(f"{settings.seed}/{task.id}")
    seen = env.reset(task)
    goal = seen.goal
    steps: list[Step] = []
    listed: list[Sequence[str]] = []
    idle, removed = set(), 0
    for action in actions:
        if seen.done:
            break
        if skip and skip(action):
            removed += 1
            continue
        if "admissible" in settings.alternatives and isinstance(env, Lister):
            valid = env.valid_actions(other_than=action)
            count = min(len(valid), settings.alternatives_per_state + _SPARE_ACTIONS)
            listed.append(draw.sample(valid, count))
        elif "admissible" in settings.alternatives and seen.admissible is None:
            raise InputError(
                f"{settings.env} lists no valid actions. Use --alternatives matched or policy."
            )
        steps.append(seen.step(action))
        seen = env.step(action)
        if isinstance(env, Pruner) and env.did_nothing(seen):
            idle.add(len(steps) - 1)
    won = seen.success and bool(steps)
    episode = Episode(task.id, split, goal, tuple(steps), task.type, env.system, seen.score, won)
    episode = replace(episode, tools=tools_of(env), group=task.group)
    return Replay(episode, listed, idle, len(actions) - len(steps) - removed, removed)
