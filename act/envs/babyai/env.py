"""The environment: tasks, splits, actions and the expert."""

from importlib.util import find_spec
from typing import Any, Self

from pydantic import Field, model_validator

from act.config import validate
from act.data.records import SPLITS, Split, normalise
from act.envs.protocol import Observation, Task
from act.envs.task_types import TaskTypeOptions
from act.errors import not_installed

TYPES = ("goto", "pickup", "putnext", "pickup-then-goto", "goto-after-pickup", "unlock")
# In the order of minigrid's own.
ACTIONS = ("turn left", "turn right", "go forward", "pick up", "drop", "toggle")
_HELD_OUT = ("putnext", "goto-after-pickup")
_TRAINING_TASKS, _HELD_OUT_TASKS = 2000, 50
_SEEDS_PER_SPLIT = 1_000_000
_LONGEST_PLAN = 200


class BabyAiOptions(TaskTypeOptions):
    known = TYPES
    held_out = _HELD_OUT

    room_size: int = Field(default=8, ge=5, le=16)
    objects: int = Field(default=8, ge=2)
    max_steps: int = Field(default=30, ge=1)

    @model_validator(mode="after")
    def _objects_fit(self) -> Self:
        if self.objects > (most := (self.room_size - 2) ** 2 // 4):
            raise ValueError(f"objects must be at most {most}, a quarter of this room's floor")
        return self


class BabyAi:
    """The keyword arguments are `BabyAiOptions`."""

    system = f"You are on a grid. Actions: {', '.join(ACTIONS)}."

    def __init__(self, **options: Any) -> None:
        if find_spec("minigrid") is None:
            raise not_installed("BabyAI", "babyai")
        self._settings = validate(BabyAiOptions, options, "babyai")
        self.options = self._settings.model_dump(mode="json")
        self.max_steps = self._settings.max_steps

    def tasks(self, split: Split) -> list[Task]:
        kinds = self._settings.ood_tasks if split == "ood" else self._settings.train_tasks
        first = SPLITS.index(split) * _SEEDS_PER_SPLIT
        count = _TRAINING_TASKS if split == "train" else _HELD_OUT_TASKS
        return [
            Task(f"{kind}/{first + index * len(TYPES) + TYPES.index(kind)}", kind)
            for index in range(count)
            for kind in kinds
        ]

    def reset(self, task: Task) -> Observation:
        from act.envs.babyai.level import Level

        self._level = Level(task.type, self._settings.room_size, self._settings.objects)
        self._level.reset(seed=int(task.id.rpartition("/")[2]))
        return Observation(self._level.describe(), f"{self._level.mission.capitalize()}.", ACTIONS)

    def step(self, action: str) -> Observation:
        if normalise(action) not in ACTIONS:
            return Observation(f"That is no action. {self._level.describe()}", "", ACTIONS)
        _, reward, ended, *_ = self._level.step(ACTIONS.index(normalise(action)))
        won = bool(reward > 0)
        return Observation(self._level.describe(), "", ACTIONS, float(won), bool(ended), won)

    def expert(self, task: Task) -> list[str]:
        from minigrid.utils.baby_ai_bot import BabyAIBot

        seen, plan = self.reset(task), list[str]()
        bot = BabyAIBot(self._level)
        while not seen.done and len(plan) < _LONGEST_PLAN:
            try:
                plan.append(ACTIONS[bot.replan()])
            except (AssertionError, IndexError):
                # The bot has given up. The builder counts a plan that does not win.
                break
            seen = self.step(plan[-1])
        return plan

    def close(self) -> None:
        """There is nothing to release."""
