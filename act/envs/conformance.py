"""Checks an environment against what act relies on."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from typing import Any

from act.data.records import SPLITS, normalise
from act.envs import Demonstrator, Env, Observation, Task, open_env

_NONSENSE = "xyzzy plugh"


class _Breach(Exception):
    """One that leaves no way to go on with a task."""


def check_env(
    name: str, options: Mapping[str, Any] | None = None, tasks_per_split: int = 2
) -> list[str]:
    """One sentence for each breach found in the first tasks of every split.

    Raises `InputError` if `name` cannot be opened as an environment at all.
    """
    breaches: list[str] = []

    @contextmanager
    def checking(what: str) -> Iterator[None]:
        try:
            yield
        except _Breach as breach:
            breaches.append(str(breach))
        except Exception as error:
            breaches.append(f"{what} raised {type(error).__name__}: {error}")

    env = open_env(name, options)
    try:
        if not isinstance(env.system, str):
            breaches.append("system must be a string.")
        if not isinstance(env.max_steps, int) or env.max_steps < 1:
            breaches.append("max_steps must be a positive integer.")
        listed: dict[str, Sequence[Task]] = {}
        for split in SPLITS:
            with checking(f"tasks({split!r})"):
                listed[split] = tasks = _tasks(env.tasks(split))
                if list(env.tasks(split)) != tasks:
                    breaches.append(f"tasks({split!r}) must give the same order every time.")
        with checking("A second instance"), closing(open_env(name, options)) as other:
            if any(
                list(other.tasks(split)) != listed[split] for split in SPLITS if split in listed
            ):
                breaches.append("Every instance must list the same tasks. Seed any shuffle.")
        ids = Counter(task.id for tasks_of in listed.values() for task in tasks_of)
        if repeated := [key for key, count in ids.items() if count > 1]:
            breaches.append(f"Task ids must be unique over all splits: {repeated[0]!r} is not.")
        if not ids:
            breaches.append("tasks() must list a task in at least one split.")
        for task in (task for tasks_of in listed.values() for task in tasks_of[:tasks_per_split]):
            with checking(f"Playing {task.id!r}"):
                breaches.extend(_play(env, task))
    finally:
        with checking("close()"):
            env.close()
    return list(dict.fromkeys(breaches))


def _tasks(tasks: object) -> list[Task]:
    if not isinstance(tasks, Sequence) or not all(
        isinstance(task, Task) and isinstance(task.id, str) for task in tasks
    ):
        raise _Breach("tasks() must return a list of Task, each with a string id.")
    return list(tasks)


def _play(env: Env, task: Task) -> Iterator[str]:
    first = _observation(env.reset(task), "reset()")
    if not first.goal:
        yield "reset() must give the goal."
    if first.done:
        yield "reset() must not return an episode that is done."
    try:
        reply = env.step(_NONSENSE)
    except Exception as error:
        yield f"step() must answer an invalid action, but raised {type(error).__name__}: {error}"
    else:
        _observation(reply, "step()")
    if isinstance(env, Demonstrator):
        yield from _follow(env, task, env.expert(task))
    again = _observation(env.reset(task), "reset()")
    if (again.goal, again.score, again.done) != (first.goal, first.score, first.done):
        yield "reset() must start the same task afresh, but its goal, score or done changed."


def _follow(env: Env, task: Task, actions: object) -> Iterator[str]:
    if not isinstance(actions, list | tuple) or not all(isinstance(a, str) for a in actions):
        raise _Breach("expert() must return a list of strings.")
    seen = _observation(env.reset(task), "reset()")
    for action in actions:
        if seen.done:
            break
        if seen.admissible is not None and normalise(action) not in map(normalise, seen.admissible):
            yield f"admissible must be complete or None, but lacks the expert's {action!r}."
        seen = _observation(env.step(action), "step()")
    if not seen.success:
        yield f"expert() does not win {task.id!r}."
    elif not seen.done:
        yield "A successful episode must be done."


def _observation(seen: object, source: str) -> Observation:
    if not isinstance(seen, Observation):
        raise _Breach(f"{source} must return an Observation, not {type(seen).__name__}.")
    if not isinstance(seen.text, str) or not isinstance(seen.goal, str):
        raise _Breach(f"{source} must give text and goal as strings.")
    if not 0 <= seen.score <= 1:
        raise _Breach(f"{source} must give a score from 0 to 1, not {seen.score}.")
    valid = () if seen.admissible is None else seen.admissible
    if not isinstance(valid, list | tuple) or not all(isinstance(one, str) for one in valid):
        raise _Breach(f"{source} must give admissible as a tuple of strings, or None.")
    return seen
