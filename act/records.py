"""The records that every part of act passes around."""

from dataclasses import dataclass
from typing import Literal, get_args

Split = Literal["train", "dev", "id", "ood"]
SPLITS: tuple[Split, ...] = get_args(Split)


@dataclass(frozen=True, slots=True)
class Step:
    """The text seen before acting, and the action taken.

    `admissible` is the complete list of valid actions, or None where that is not known.
    """

    observation: str
    action: str
    admissible: tuple[str, ...] | None = None


@dataclass(frozen=True, slots=True)
class State:
    """Everything that an agent may see. `system` describes the environment and its actions."""

    goal: str
    observation: str
    history: tuple[Step, ...] = ()
    admissible: tuple[str, ...] | None = None
    system: str = ""


@dataclass(frozen=True, slots=True)
class Episode:
    """A demonstration or a rollout.

    `task` is the task's type, which results are broken down by. `score` runs from 0 to 1.
    """

    id: str
    split: Split
    goal: str
    steps: tuple[Step, ...]
    task: str = ""
    system: str = ""
    score: float = 1.0
    success: bool = True
    end_reason: str = "done"

    def state(self, step: int) -> State:
        """The state in which `steps[step]` was taken."""
        now = self.steps[step]
        return State(self.goal, now.observation, self.steps[:step], now.admissible, self.system)


@dataclass(frozen=True, slots=True)
class Pair:
    """The expert's action at one step of an episode, and a different action presumed worse."""

    episode_id: str
    step: int
    split: Split
    expert: str
    alternative: str
    origin: str


def normalise(action: str) -> str:
    """The form in which actions are compared: lower case, with single spaces."""
    return " ".join(action.lower().split())
