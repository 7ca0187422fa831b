"""The `lac` and `judged` agents."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from act.agents import PolicyAgent
from act.choosing.decision import Assessor, Options, choose
from act.choosing.foresight import Foresight
from act.choosing.proposals import Proposer
from act.choosing.tournament import Tournament
from act.evaluation.settings import EvalSettings
from act.journal import Cache
from act.records import State
from act.runs import PASSED_TO_SUCCESSORS, model_source, model_stamp, trained_with
from act.speakers import LocalSpeaker, Speaker, open_speaker

_LOADED_BY = {"dtype", *PASSED_TO_SUCCESSORS}
_PROPOSED_BY = {*_LOADED_BY, "seed", "candidates", "think", "decoding", "avoid_repeats"}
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
    speaker: Speaker,
    policy: PolicyAgent,
    settings: EvalSettings,
    cache: Path | None,
) -> Iterator[ChoosingAgent]:
    """`speaker` and `policy` are the actor `target`, which is also the critic if none is named."""
    scorer = speaker if isinstance(speaker, LocalSpeaker) and not settings.think else None
    tokens = settings.microbatch(scorer.model) if scorer else 0
    proposer = Proposer(policy, scorer, settings.candidates, tokens)
    proposing = model_stamp(target), settings.definition(_PROPOSED_BY), policy.max_tokens
    name = settings.critic or target
    own = settings.model_copy(
        update=trained_with(name, PASSED_TO_SUCCESSORS) if settings.critic else {}
    )
    assessing = model_stamp(name), own.definition(_ASSESSED_BY[settings.agent])
    assessed = Cache(cache, assessing)
    with ExitStack() as held:
        assessor: Assessor | None = None
        if any(settings.alphas):
            if settings.agent == "lac":
                model_source(name)
            critic = held.enter_context(open_speaker(name, own)) if settings.critic else speaker
            if settings.agent == "judged":
                assessor = Tournament(critic, own.judge, own.max_reply_tokens, own)
            else:
                assert isinstance(critic, LocalSpeaker)
                assessor = held.enter_context(closing(Foresight(critic, own, assessed)))
        prior = settings.prior and settings.agent == "lac"
        proposed = Cache(cache, proposing)
        yield ChoosingAgent(proposer, assessor, proposed, assessed, settings.alphas[0], prior)
