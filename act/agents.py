"""Agents: all that evaluation knows about a method."""

import copy
import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

from act.decoding import Decoding
from act.errors import InputError
from act.prompter import MAX_ACTION_TOKENS
from act.prompts import CLOSE
from act.records import State
from act.runs import PASSED_TO_SUCCESSORS, trained_with
from act.sampling.protocol import Constraint, Sampling
from act.settings import ModelSettings
from act.speakers import LocalSpeaker, Speaker, open_speaker

# An endpoint may think before it acts, whatever the prompt says.
_ENDPOINT_REPLY_TOKENS = 2048


class Agent(Protocol):
    def act(self, states: Sequence[State]) -> list[str | None]:
        """One action a state; None where the agent named none."""


class PolicyAgent:
    """Acts greedily on the action prompt, which shows no candidates."""

    def __init__(
        self,
        speaker: Speaker,
        max_action_tokens: int,
        seed: int = 0,
        think: bool = False,
        decoding: Decoding | None = None,
    ) -> None:
        self.decoding, self._live = decoding or Decoding(), False
        if not (self.decoding.is_free or isinstance(speaker, LocalSpeaker)):
            raise InputError(
                "An endpoint gives only text, so it cannot decode among valid actions or avoid "
                "repeats. Use --decoding free and avoid_repeats=false, or a model's weights."
            )
        self._speaker, self.max_tokens = speaker, max_action_tokens
        self._seed, self._think = seed, think

    @classmethod
    @contextmanager
    def open(cls, name: str, settings: Mapping[str, Any]) -> Iterator["PolicyAgent"]:
        """`name` is as in `open_speaker`. A run is prompted as it was trained."""
        chosen = ModelSettings(**{**trained_with(name, PASSED_TO_SUCCESSORS), **settings})
        with open_speaker(name, chosen) as speaker:
            local = isinstance(speaker, LocalSpeaker)
            yield cls(speaker, MAX_ACTION_TOKENS if local else _ENDPOINT_REPLY_TOKENS, chosen.seed)

    def live(self) -> "PolicyAgent":
        """The same agent, for a caller that asks about all of its running episodes at each step."""
        other = copy.copy(self)
        other._live = True
        return other

    def act(self, states: Sequence[State]) -> list[str | None]:
        return [actions[0] for actions in self.propose(states, count=1, temperature=0)]

    def propose(
        self, states: Sequence[State], count: int, temperature: float
    ) -> list[list[str | None]]:
        """`count` sampled actions a state; None for a reply that names none.

        They depend on the seed and the states alone, and not on earlier calls.
        """
        seen = ascii([(state.goal, state.observation, len(state.history)) for state in states])
        seed = random.Random(f"{self._seed}/{seen}").getrandbits(63)
        # A thought may mention the closing tag.
        stop = None if self._think else CLOSE
        sampling = Sampling(self.max_tokens, count, temperature, stop, seed, self._live)
        if self.decoding.is_free:
            return self._speaker.act(states, sampling, self._think)
        sampling = replace(sampling, constraints=tuple(map(self._constraint, states)))
        drawn = self._speaker.act(states, sampling, self._think)
        # A barred action can be spelt in other tokens.
        return [
            [action if action and self.decoding.permits(state, action) else None for action in some]
            for state, some in zip(states, drawn, strict=True)
        ]

    def _constraint(self, state: State) -> Constraint:
        assert isinstance(self._speaker, LocalSpeaker)
        reply = partial(self._speaker.prompter.answer, state)
        if allowed := self.decoding.allowed(state):
            return Constraint(allowed=tuple(map(reply, allowed)))
        return Constraint(barred=tuple(map(reply, self.decoding.barred(state))))
