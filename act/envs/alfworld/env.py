"""ALFWorld as an `Env` and a `Demonstrator`."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, field_validator

from act.config import Settings, split_commas, validate
from act.envs.alfworld import catalogue
from act.envs.alfworld.grammar import (
    NOTHING_HAPPENS,
    Grammar,
    describe,
    translate_action,
    translate_episode,
)
from act.envs.alfworld.process import Worker
from act.envs.protocol import Observation, Task
from act.errors import InputError, SimulatorError
from act.records import Episode, Split


class AlfWorldOptions(Settings):
    grammar: Grammar = "move"
    """The wording that the agent sees, whichever the game files have."""
    expert: Literal["searcher", "explorer", "planner", "walkthrough"] = "searcher"
    task_types: tuple[catalogue.TaskType, ...] = Field(catalogue.TASK_TYPES, min_length=1)
    max_steps: int = Field(default=50, ge=1)
    timeout_seconds: float = Field(default=120, gt=0, le=86_400)

    _split_commas = field_validator("task_types", mode="before")(split_commas)


class AlfWorld:
    """The keyword arguments are `AlfWorldOptions`. The first game starts the worker process."""

    def __init__(self, **options: Any) -> None:
        self._settings = validate(AlfWorldOptions, options, "alfworld")
        if os.name == "nt":
            raise InputError("ALFWorld's planner does not run on Windows. Use WSL.")
        catalogue.require_packages()
        self.data = catalogue.find_data()
        self.options = self._settings.model_dump(mode="json")
        self.system = describe(self._settings.grammar)
        self.max_steps = self._settings.max_steps
        self.worker = Worker(self.data)
        self._tasks: dict[Split, tuple[Task, ...]] = {}
        self._playing = False

    def tasks(self, split: Split) -> Sequence[Task]:
        if split not in self._tasks:
            found = catalogue.list_tasks(self.data, split, self._settings.task_types)
            self._tasks[split] = tuple(found)
        return self._tasks[split]

    def reset(self, task: Task) -> Observation:
        seen: Observation = self._call("reset", self._prepare(task), self._settings.grammar)
        self._playing = True
        return seen

    def step(self, action: str) -> Observation:
        """Accepts either grammar. As in the benchmark, any other inexact command does nothing."""
        if not self._playing:
            raise SimulatorError("ALFWorld has no episode in progress. Call reset first.")
        seen: Observation = self._call("step", action)
        return seen

    def translate(self, episode: Episode) -> Episode:
        return translate_episode(episode, self._settings.grammar)

    def close(self) -> None:
        self.worker.close()

    def expert(self, task: Task) -> Sequence[str]:
        """Ends any episode in progress, since the expert plays in the same engine."""
        actions = self._call("expert", self._prepare(task), self._settings.expert)
        return [translate_action(action, self._settings.grammar) for action in actions]

    def replan(self) -> Sequence[str]:
        return [translate_action(action, self._settings.grammar) for action in self._call("plan")]

    def is_needless(self, action: str) -> bool:
        return action in ("look", "inventory")

    def did_nothing(self, reply: Observation) -> bool:
        return reply.text == NOTHING_HAPPENS

    def _prepare(self, task: Task) -> Path:
        path = self.data / catalogue.GAMES / task.id / catalogue.GAME_FILE
        if not path.is_file():
            raise InputError(f"ALFWorld has no task {task.id!r}. Take one from tasks(split).")
        self._playing = False
        self.worker.start()
        return path

    def _call(self, method: str, *arguments: Any) -> Any:
        try:
            return self.worker.call(method, *arguments, seconds=self._settings.timeout_seconds)
        except BaseException:
            self._playing = False
            raise
