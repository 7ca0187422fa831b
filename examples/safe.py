"""An environment of one's own: find a safe's number by halving the range."""

from act.envs import Observation, Task


class Safe:
    system = "Open the safe. Your only action is: try N."

    def __init__(self, max_steps: int = 7) -> None:
        self.max_steps = max_steps

    def tasks(self, split: str) -> list[Task]:
        numbers = [1 + index * 37 % 60 for index in range(60)]
        parts = {"train": numbers[:40], "dev": numbers[40:50], "id": numbers[50:]}
        return [Task(str(number)) for number in parts.get(split, [])]

    def reset(self, task: Task) -> Observation:
        self.number = int(task.id)
        return Observation("The dial runs from 1 to 60.", goal="Open the safe.")

    def step(self, action: str) -> Observation:
        guesses = {f"try {number}": number for number in range(1, 61)}
        if action not in guesses:
            return Observation("Nothing happens.")
        if guesses[action] == self.number:
            return Observation("It opens.", score=1.0, done=True, success=True)
        side = "low" if guesses[action] < self.number else "high"
        return Observation(f"{guesses[action]} is too {side}.")

    def expert(self, task: Task) -> list[str]:
        low, high, actions = 1, 60, []
        while (guess := (low + high) // 2) != int(task.id):
            actions.append(f"try {guess}")
            low, high = (guess + 1, high) if guess < int(task.id) else (low, guess - 1)
        return [*actions, f"try {guess}"]

    def close(self) -> None:
        """There is nothing to release."""
