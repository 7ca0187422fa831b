"""The `lac` and `judged` agents."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from act.agents.policy import PolicyAgent
from act.agents.reranking.decision import Assessor, Options, choose
from act.agents.reranking.lac_critic import LacCritic
from act.agents.reranking.proposals import Proposer
from act.agents.reranking.tournament import Tournament
from act.config import Mark
from act.config.evaluation import EvalSettings
from act.config.settings import DecodingSettings
from act.data.records import State
from act.data.runs import model_source, model_stamp, trained_with
from act.inference.generators import LocalGenerator, TextGenerator, open_generator
from act.runtime.journal import Cache

_INHERITED = EvalSettings.marked(Mark.INHERITED)
_LOADED_BY = {"dtype", *_INHERITED}
_PROPOSED_BY = {*_LOADED_BY, "seed", "candidates", "think", *DecodingSettings.model_fields}
_ASSESSED_BY = {
    "lac": {*_LOADED_BY, "agent", "imagined_steps", "reflection", "max_imagined_tokens"},
    "judged": {*_LOADED_BY, "agent", "judge", "max_reply_tokens"},
}


@dataclass
class ChoosingAgent:
    """Proposals and their Q are cached, so another `alpha` or `prior` costs nothing."""

    proposer: Proposer
    assessor: Assessor | None
    proposed: Cache
    assessed: Cache
    alpha: float = 1.0
    prior: bool = True

    def act(self, states: Sequence[State]) -> list[str | None]:
        return [choose(one.candidates, self.alpha, self.prior) for one in self.weigh(states)]

    def weigh(self, states: Sequence[State]) -> list[Options]:
        found = self.proposed.get(states, Options, self.proposer.propose)
        if self.assessor is None:
            return found
        contested = [i for i, options in enumerate(found) if len(options.candidates) > 1]
        cases = [(states[i], found[i]) for i in contested]
        assessed = self.assessed.get(cases, Options, self.assessor.assess)
        for i, options in zip(contested, assessed, strict=True):
            found[i] = options
        return found


@contextmanager
def open_choosing(
    target: str | Path,
    generator: TextGenerator,
    policy: PolicyAgent,
    settings: EvalSettings,
    cache: Path | None,
) -> Iterator[ChoosingAgent]:
    """`generator` and `policy` are the actor `target`, which is the critic too if none is named."""
    scorer = generator if isinstance(generator, LocalGenerator) and not settings.think else None
    tokens = settings.microbatch(scorer.model.device.type) if scorer else 0
    proposer = Proposer(policy, scorer, settings.candidates, tokens)
    proposing = model_stamp(target), settings.definition(_PROPOSED_BY), policy.max_tokens
    name = settings.critic or target
    own = settings.model_copy(
        update=trained_with(name, _INHERITED) if settings.critic else {}
    )
    assessing = model_stamp(name), own.definition(_ASSESSED_BY[settings.agent])
    assessed = Cache(cache, assessing)
    with ExitStack() as held:
        assessor: Assessor | None = None
        if any(settings.alphas):
            if settings.agent == "lac":
                model_source(name)
            critic = held.enter_context(open_generator(name, own)) if settings.critic else generator
            if settings.agent == "judged":
                assessor = Tournament(critic, own.judge, own.max_reply_tokens, own)
            else:
                assert isinstance(critic, LocalGenerator)
                assessor = held.enter_context(closing(LacCritic(critic, own, assessed)))
        prior = settings.prior and settings.agent == "lac"
        proposed = Cache(cache, proposing)
        yield ChoosingAgent(proposer, assessor, proposed, assessed, settings.alphas[0], prior)
