"""An agent that has a critic rerank its policy's likeliest actions."""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Generic, TypeVar

from act.agents.policy import PolicyAgent
from act.agents.reranking.decision import Assessor, Options, choose
from act.agents.reranking.proposals import Proposer
from act.agents.reranking.tournament import Tournament
from act.config import Mark
from act.config.evaluation import EvalSettings
from act.config.settings import DecodingSettings
from act.data.pairs import PairSet
from act.data.records import State
from act.data.runs import model_stamp, trained_with
from act.inference.generators import TextGenerator
from act.inference.loading import open_generator
from act.runtime.journal import Cache

_INHERITED = EvalSettings.marked(Mark.INHERITED)
_LOADED_BY = {"dtype", *_INHERITED}
_PROPOSED_BY = {*_LOADED_BY, "seed", "candidates", "think", *DecodingSettings.model_fields}
E = TypeVar("E", bound=EvalSettings)


@dataclass
class RerankingAgent:
    """Proposes several actions, has a critic give each a value Q, and takes the best.

    Proposals and their Q are cached, so trying another `alpha` or `prior` costs nothing.
    """

    proposer: Proposer
    proposed: Cache
    assessed: Cache
    assessor: Assessor | None = None
    alpha: float = 1.0
    prior: bool = False
    reach: float = math.inf
    """A candidate that is further behind the first in log π is left out, and not assessed."""

    def live(self) -> "RerankingAgent":
        """Returns a copy for live play, which keeps each running episode's KV cache."""
        return replace(self, proposer=replace(self.proposer, live=True))

    def act(self, states: Sequence[State]) -> list[str | None]:
        return [choose(one.candidates, self.alpha, self.prior) for one in self.weigh(states)]

    def weigh(self, states: Sequence[State]) -> list[Options]:
        found = self.proposed.get(states, Options, self.proposer.propose)
        if self.assessor is None:
            return found
        found = [options.within(self.reach) for options in found]
        contested = [i for i, options in enumerate(found) if len(options.candidates) > 1]
        cases = [(states[i], found[i]) for i in contested]
        assessed = self.assessed.get(cases, Options, self.assessor.assess)
        for i, options in zip(contested, assessed, strict=True):
            found[i] = options
        return found


@dataclass(frozen=True)
class Actor(Generic[E]):
    """The loaded run or model that acts. It is also the critic, if the settings name none."""

    name: str | Path
    generator: TextGenerator
    policy: PolicyAgent
    settings: E
    cache: Path | None

    @property
    def critic_settings(self) -> E:
        critic = self.settings.critic
        return self.settings.model_copy(update=trained_with(critic, _INHERITED) if critic else {})

    def open_critic(self, held: ExitStack) -> TextGenerator:
        if not self.settings.critic:
            return self.generator.remembering()
        critic = open_generator(self.settings.critic, self.critic_settings)
        return held.enter_context(critic).remembering()

    def reranking(self, *critic_reads: str) -> RerankingAgent:
        """Returns an agent with no critic yet. `critic_reads` names the settings that affect Q."""
        settings, critic = self.settings, self.critic_settings
        scorer = None if settings.think else self.generator.scorer
        tokens = settings.microbatch(scorer.model.device.type) if scorer else 0
        proposer = Proposer(self.policy, scorer, settings.candidates, tokens)
        proposing = (
            model_stamp(self.name),
            settings.definition(_PROPOSED_BY),
            self.policy.max_tokens,
        )
        asked = critic.definition({*_LOADED_BY, "agent", *critic_reads})
        assessing = model_stamp(settings.critic or self.name), asked
        return RerankingAgent(proposer, Cache(self.cache, proposing), Cache(self.cache, assessing))


def open_judged(actor: Actor[EvalSettings], data: PairSet, held: ExitStack) -> RerankingAgent:
    """Returns the reranking agent whose critic is one of ACT's judges."""
    agent, own = actor.reranking("judge", "max_reply_tokens"), actor.critic_settings
    agent.assessor = Tournament(actor.open_critic(held), own)
    if (weight := actor.settings.critic_weight) is not None:
        agent.alpha, agent.prior, agent.reach = weight, True, weight
    return agent


OpenAgent = Callable[[Actor[E], PairSet, ExitStack], RerankingAgent]
