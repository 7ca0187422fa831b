"""A policy's likeliest distinct actions."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from act.agents.policy import PolicyAgent
from act.agents.reranking.decision import Candidate, Options
from act.data.records import State, normalise
from act.inference.generators import LocalGenerator
from act.inference.protocol import Constraint, SamplingParams
from act.inference.split import total_logprobs
from act.models.tree import Continuation

# A list of valid actions up to this long is scored whole.
SHORT_LIST = 64
_DRAWS_PER_CANDIDATE = 3


@dataclass(frozen=True)
class Proposer:
    """Finds the `count` likeliest actions in each state, with their log-probabilities.

    An endpoint or a model that thinks first has no `scorer`. An action's probability is then its
    share of the sampled replies.
    """

    agent: PolicyAgent
    scorer: LocalGenerator | None
    count: int
    tokens_per_microbatch: int
    live: bool = False

    def propose(self, states: Sequence[State]) -> list[Options]:
        if self.live and self.scorer and self.agent.decoding.valid:
            allowed = list(map(self.agent.decoding.allowed, states))
            if all(allowed):
                return self._searched(self.scorer, states, allowed)
        pools = self._pools(states)
        if self.scorer is None:
            shares = [[math.log(n / pool.total()) for n in pool.values()] for pool in pools]
            return [self._best(pool, priors, 0) for pool, priors in zip(pools, shares, strict=True)]
        model, renderer = self.scorer.model, self.scorer.renderer
        replies = [
            [Continuation(prompt, renderer.answer(state, action)) for action in pool]
            for state, prompt, pool in zip(states, map(renderer.acting, states), pools, strict=True)
        ]
        flat = [reply for group in replies for reply in group]
        priors = iter(total_logprobs(model, flat, self.tokens_per_microbatch))
        return [
            self._best(pool, [next(priors) for _ in pool], model.cost(group) if group else 0)
            for pool, group in zip(pools, replies, strict=True)
        ]

    def _searched(
        self, scorer: LocalGenerator, states: Sequence[State], allowed: Sequence[Sequence[str]]
    ) -> list[Options]:
        """Finds the likeliest valid actions without scoring the rest or rereading a history."""
        prompts = list(map(scorer.renderer.acting, states))
        actions = [
            {scorer.renderer.answer(state, action): action for action in some}
            for state, some in zip(states, allowed, strict=True)
        ]
        limits = tuple(Constraint(tuple(replies), ranked=self.count) for replies in actions)
        sampling = SamplingParams(self.agent.max_tokens, 1, 0, live=True, constraints=limits)
        drawn = scorer.sampler.sample(prompts, sampling)
        return [
            Options(
                tuple(Candidate(named[reply], prior) for reply, prior in sample.ranking),
                scorer.model.cost([Continuation(prompt, reply) for reply, _ in sample.ranking]),
            )
            for prompt, named, (sample,) in zip(prompts, actions, drawn, strict=True)
        ]

    def _pools(self, states: Sequence[State]) -> list[Counter[str]]:
        """Returns each state's valid actions if they are few, and else sampled actions."""
        permits = self.agent.decoding.permits
        pools = [
            Counter(a for a in state.admissible or () if self.scorer and permits(state, a))
            for state in states
        ]
        open_ended = [i for i, pool in enumerate(pools) if not 0 < len(pool) <= SHORT_LIST]
        if asked := [states[i] for i in open_ended]:
            drawn = self.agent.propose(asked, self.count * _DRAWS_PER_CANDIDATE, temperature=1)
            for i, greedy, sampled in zip(open_ended, self.agent.act(asked), drawn, strict=True):
                spellings: dict[str, str] = {}
                actions = filter(None, (greedy, *sampled))
                pools[i] = Counter(spellings.setdefault(normalise(a), a) for a in actions)
        return pools

    def _best(self, pool: Counter[str], priors: Sequence[float], tokens: int) -> Options:
        ranked = sorted(map(Candidate, pool, priors), key=lambda candidate: -candidate.prior)
        return Options(tuple(ranked[: self.count]), tokens)
