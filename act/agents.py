"""Agents: all that evaluation knows about a method."""

import random
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from act.models.loading import load_model
from act.prompter import MAX_ACTION_TOKENS, Prompter
from act.prompts import CLOSE
from act.records import State
from act.runs import Run, kind_of, model_source
from act.sampling.local import LocalSampler
from act.sampling.protocol import Sampler, Sampling


class Agent(Protocol):
    def act(self, states: Sequence[State]) -> list[str | None]:
        """One action a state; None where the agent named none."""


class PolicyAgent:
    """Acts greedily on the action prompt, which shows no candidates."""

    def __init__(
        self,
        sampler: Sampler,
        prompter: Prompter,
        max_action_tokens: int = MAX_ACTION_TOKENS,
        seed: int = 0,
        think: bool = False,
    ) -> None:
        self.sampler, self.prompter = sampler, prompter
        self._max_action_tokens = max_action_tokens
        self._seeds = random.Random(seed)
        self._think = think

    @classmethod
    def load(cls, source: str, max_prompt_tokens: int, seed: int = 0) -> "PolicyAgent":
        """`source` is a model, or a run, which is prompted as it was trained."""
        model = load_model(model_source(source))
        trained = Run.open(Path(source)).config.settings if kind_of(source) == "run" else {}
        listing = trained.get("show_admissible", True)
        prompter = Prompter(model.chat, max_prompt_tokens, model.context_tokens, listing)
        return cls(LocalSampler(model), prompter, seed=seed)

    def act(self, states: Sequence[State]) -> list[str | None]:
        return [actions[0] for actions in self.propose(states, count=1, temperature=0)]

    def propose(
        self, states: Sequence[State], count: int, temperature: float
    ) -> list[list[str | None]]:
        """`count` sampled actions a state; None for a reply that names none."""
        seed, think = self._seeds.getrandbits(63), self._think
        # A thought may mention the closing tag.
        stop = None if think else CLOSE
        sampling = Sampling(self._max_action_tokens, count, temperature, stop, seed)
        prompts = [self.prompter.acting(state, think) for state in states]
        return [
            [self.prompter.read(state, sample.text, sample.truncated, think) for sample in group]
            for state, group in zip(states, self.sampler.sample(prompts, sampling), strict=True)
        ]
