"""Plays given actions again in a simulator."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from act.data.records import SPLITS, Episode
from act.envs import Env, Observation, Task
from act.errors import InputError


class Replayed(NamedTuple):
    seen: Observation
    steps: int


def replay(env: Env, task: Task, actions: Sequence[str]) -> Replayed:
    """From a reset, until the actions run out or the episode ends."""
    return carry_on(env, Replayed(env.reset(task), 0), actions)


def carry_on(env: Env, start: Replayed, actions: Sequence[str]) -> Replayed:
    seen, steps = start
    # A step in which an agent named no action never reached the simulator.
    for action in filter(None, actions):
        if seen.done:
            break
        seen, steps = env.step(action), steps + 1
    return Replayed(seen, steps)


def tasks_of(env: Env, episodes: Iterable[Episode]) -> dict[str, Task]:
    """Each episode's task, by its id."""
    known = {task.id: task for split in SPLITS for task in env.tasks(split)}
    try:
        # DAgger names its episodes TASK@NUMBER, since it may play a task more than once.
        return {
            e.id: known.get(e.id) or known.get(e.id.rpartition("@")[0]) or known[e.id]
            for e in episodes
        }
    except KeyError as error:
        raise InputError(
            f"The episode {error} is not one of the simulator's tasks, so it cannot be replayed. "
            "Build the pairs with --env and without --from."
        ) from None
