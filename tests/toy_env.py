"""A tiny deterministic environment, opened as "tests.toy_env:Doors"."""

import random
from itertools import permutations

from act.envs import Observation, Task

COLOURS = ("red", "blue", "green", "black")
_ROOMS = list(permutations(COLOURS, 3))


class Doors:
    """Take the goal's key and open its door; then, for `enter` and `lock`, one action more.

    `lock` is held out. Taking a wrong key loses at once, and an invalid action does nothing.
    """

    system = "Actions: take X key, open X door, enter X door, lock X door."

    def __init__(self, tasks_per_split=24, max_steps=5):
        self.options = {"tasks_per_split": tasks_per_split, "max_steps": max_steps}
        self.max_steps = max_steps

    def tasks(self, split):
        types = ("lock",) if split == "ood" else ("open", "enter")
        count = self.options["tasks_per_split"]
        return [Task(f"{split}/{index}", types[index % len(types)]) for index in range(count)]

    def expert(self, task):
        colour = self._layout(task)[1]
        last = [] if task.type == "open" else [f"{task.type} {colour} door"]
        return [f"take {colour} key", f"open {colour} door", *last]

    def reset(self, task):
        self._colours, colour = self._layout(task)
        self._plan, self._done = Doors.expert(self, task), 0
        text = f"You see doors and keys: {', '.join(self._colours)}."
        return Observation(text, f"{task.type.title()} the {colour} door.", self._admissible())

    def step(self, action):
        action = " ".join(action.lower().split())
        lost = False
        if self._done < len(self._plan) and action == self._plan[self._done]:
            self._done += 1
            text = f"You {action}."
        elif action.startswith("take") and action in self._admissible():
            text, lost = "That key breaks.", True
        else:
            text = "Nothing happens."
        won = self._done == len(self._plan)
        score = self._done / len(self._plan)
        return Observation(text, "", self._admissible(), score, won or lost, won)

    def close(self):
        pass

    def _admissible(self):
        forms = (["take {} key"], ["open {} door"], ["enter {} door", "lock {} door"], [])
        return tuple(form.format(colour) for form in forms[self._done] for colour in self._colours)

    def _layout(self, task):
        draw = random.Random(task.id)
        colours = draw.choice(_ROOMS)
        return colours, draw.choice(colours)
