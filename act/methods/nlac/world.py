"""What differs between NLAC in a simulator and NLAC on questions."""

from collections.abc import Sequence
from typing import Protocol

from act.data.records import Episode, State
from act.inference.generators import TextGenerator
from act.inference.protocol import Reply, SamplingParams
from act.methods.nlac.replay_buffer import Transition
from act.models.tree import Continuation, Tokens

TARGET = "target"
"""The name of the slowly updated copy of the weights."""

Worth = tuple[float, int]
"""A predicted score from 0 to 1, and minus the steps to it. More is better."""


class World(Protocol):
    steps: int

    def collect(self, step: int, seed: int) -> list[Episode]:
        """New episodes of the present policy."""

    def dev_score(self) -> float: ...

    def draw(self, states: Sequence[State], sampling: SamplingParams) -> list[str | None]:
        """The policy's action in each state."""

    def ask(
        self, generator: TextGenerator, cases: Sequence[tuple[State, str]], sampling: SamplingParams
    ) -> list[Reply]: ...

    def prompt(self, state: State, request: str) -> Tokens:
        """The tokens that `ask` gives the policy."""

    def prediction_request(self, action: str) -> str:
        """All that the successor model is told besides the state."""

    def targets(self, transitions: Sequence[Transition]) -> list[str | None]:
        """What the successor model should have predicted; None where that could not be written."""

    def as_played(self, transition: Transition) -> str | None:
        """A target from how the episode really went on, for where `targets` has none."""

    def worth(self, prediction: str) -> Worth | None: ...

    def critiques(self, cases: Sequence[tuple[State, str, str]]) -> list[str]:
        """Of each state's action, given its prediction."""

    def refinement_request(self, action: str, critique: str) -> str: ...

    def read_refinement(self, reply: Reply) -> str | None:
        """The action alone, or None if there is none that a student may see."""

    def demonstration(self, state: State, action: str) -> Continuation:
        """The action as the reply to the plain policy prompt."""
