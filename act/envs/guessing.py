"""A game of 20 Questions cut down to one question, in which `lac-small` and `nlac-small` play."""

from random import Random

from act.data.records import Split
from act.envs.protocol import Observation, Task

_THINGS = (
    *("ball", "cup", "hat", "pen", "box", "key", "bag", "lamp", "bowl", "ring", "chair", "drum"),
    *("bell", "door", "boat", "clock", "mask", "vase", "shoe", "doll", "fan", "jar", "pot", "flag"),
)
_FEATURES = {
    "colour": ("red", "blue", "green", "pink", "black", "white", "yellow", "brown"),
    "material": ("wooden", "glass", "steel", "paper", "plastic", "stone", "leather", "rubber"),
    "origin": ("French", "German", "Indian", "Greek", "Swiss", "Dutch", "Irish", "Chinese"),
}
_SPLITS = {"train": range(1500), "dev": range(1500, 1800), "id": range(1800, 2100)}
_GAMES_PER_QUESTION = 4


class GuessingGame:
    """One of a few `things` is the secret. They are described by one feature, such as their colour,
    so asking for that feature reveals the secret. A guess or a second question ends the game.

    The demonstrations are a novice's won games, as a log that is filtered by success would have
    them: three in four are lucky guesses, made without asking.
    """

    system = "Ask about the secret thing, or guess it."
    max_steps = 2
    lightweight = True

    def __init__(self, things: int = 3) -> None:
        if not 2 <= things <= (most := min(map(len, _FEATURES.values()))):
            raise ValueError(f"things must be from 2 to {most}")
        self._count = things

    def tasks(self, split: Split) -> list[Task]:
        return [Task(str(number)) for number in _SPLITS.get(split, ())]

    def reset(self, task: Task) -> Observation:
        draws, self._asked = Random(task.id), False
        self._shown = [*_FEATURES][int(task.id) % len(_FEATURES)]
        things, place = draws.sample(_THINGS, self._count), draws.randrange(self._count)
        values = {feature: draws.sample(known, self._count) for feature, known in _FEATURES.items()}
        named = [*map(" ".join, zip(values[self._shown], things, strict=True))]
        self._secret = named[place]
        self._answers = {f"ask {feature}": own[place] for feature, own in values.items()}
        self._valid = (*self._answers, *(f"guess {name}" for name in named))
        goal = f"By {self._shown}: {', '.join(named)}"
        return Observation(goal, goal, self._valid)

    def step(self, action: str) -> Observation:
        if action == f"guess {self._secret}":
            return Observation("Right.", score=1.0, done=True, success=True)
        if self._asked or action not in self._answers:
            return Observation("Wrong.", done=True)
        self._asked = True
        return Observation(f"It is {self._answers[action]}.", admissible=self._valid)

    def expert(self, task: Task) -> list[str]:
        self.reset(task)
        question = [] if int(task.id) % _GAMES_PER_QUESTION else [f"ask {self._shown}"]
        return [*question, f"guess {self._secret}"]

    def close(self) -> None:
        """There is nothing to release."""
