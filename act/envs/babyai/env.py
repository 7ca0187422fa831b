"""The environment: tasks, splits, actions and the expert."""

from collections.abc import Sequence
from importlib.util import find_spec

from act.envs.protocol import Observation, Task
from act.errors import not_installed
from act.records import SPLITS, Split, normalise

TYPES = ("goto", "pickup", "putnext", "pickup-then-goto", "goto-after-pickup", "unlock")
# In the order of minigrid's own.
ACTIONS = ("turn left", "turn right", "go forward", "pick up", "drop", "toggle")
_HELD_OUT = ("putnext", "goto-after-pickup")
_TRAINING_TASKS, _HELD_OUT_TASKS = 2000, 50
_SEEDS_PER_SPLIT = 1_000_000
_LONGEST_PLAN = 200


class BabyAi:
    system = f"You are on a grid. Actions: {', '.join(ACTIONS)}."

    def __init__(
        self,
        train_tasks: Sequence[str] | None = None,
        ood_tasks: Sequence[str] | None = None,
        room_size: int = 8,
        objects: int = 8,
        max_steps: int = 30,
    ) -> None:
        if find_spec("minigrid") is None:
            raise not_installed("BabyAI", "babyai")
        if ood_tasks is None:
            ood_tasks = [kind for kind in _HELD_OUT if kind not in (train_tasks or ())]
        if train_tasks is None:
            train_tasks = [kind for kind in TYPES if kind not in ood_tasks]
        named = [*train_tasks, *ood_tasks]
        if not train_tasks or not set(named) <= set(TYPES) or len(set(named)) < len(named):
            raise ValueError(
                f"train_tasks and ood_tasks must list different ones of {', '.join(TYPES)}"
            )
        if not all(type(number) is int for number in (room_size, objects, max_steps)):
            raise ValueError("room_size, objects and max_steps must be whole numbers")
        if (
            not 5 <= room_size <= 16
            or not 2 <= objects <= (room_size - 2) ** 2 // 4
            or max_steps < 1
        ):
            raise ValueError(
                "room_size must be 5 to 16, objects from 2 to a quarter of the floor, and "
                "max_steps above 0"
            )
        self._trained, self._held_out = train_tasks, ood_tasks
        self._room_size, self._objects, self.max_steps = room_size, objects, max_steps

    def tasks(self, split: Split) -> list[Task]:
        kinds = self._held_out if split == "ood" else self._trained
        first = SPLITS.index(split) * _SEEDS_PER_SPLIT
        count = _TRAINING_TASKS if split == "train" else _HELD_OUT_TASKS
        return [
            Task(f"{kind}/{first + index * len(TYPES) + TYPES.index(kind)}", kind)
            for index in range(count)
            for kind in kinds
        ]

    def reset(self, task: Task) -> Observation:
        from act.envs.babyai.level import Level

        self._level = Level(task.type, self._room_size, self._objects)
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
