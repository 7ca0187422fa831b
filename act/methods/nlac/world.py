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
        """Plays this step's tasks with the present policy."""

    def dev_score(self) -> float: ...

    def draw(self, states: Sequence[State], sampling: SamplingParams) -> list[str | None]:
        """Samples the policy's action in each state."""

    def ask(
        self, generator: TextGenerator, cases: Sequence[tuple[State, str]], sampling: SamplingParams
    ) -> list[Reply]: ...

    def prompt(self, state: State, request: str) -> Tokens:
        """Returns the tokens that `ask` would give the policy."""

    def prediction_request(self, action: str) -> str:
        """Returns the request to predict the future after `action`."""

    def targets(self, transitions: Sequence[Transition]) -> list[str | None]:
        """Returns what should have been predicted for each, or None if it could not be written."""

    def as_played(self, transition: Transition) -> str | None:
        """Returns a target from the episode's real outcome, to use where `targets` gives None."""

    def worth(self, prediction: str) -> Worth | None: ...

    def critiques(self, cases: Sequence[tuple[State, str, str]]) -> list[str]:
        """Returns a critique for each state, action and predicted future."""

    def refinement_request(self, action: str, critique: str) -> str: ...

    def read_refinement(self, reply: Reply) -> str | None:
        """Returns the refined action, or None if the reply has none that is fit to imitate."""

    def demonstration(self, state: State, action: str) -> Continuation:
        """Encodes the action as the reply to the policy's usual prompt."""
