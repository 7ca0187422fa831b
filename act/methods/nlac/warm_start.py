"""Writes futures and refinements from real episodes, to teach a small model NLAC's roles."""

from collections import defaultdict
from collections.abc import Sequence
from random import Random

from act.methods.nlac.answers import Answers
from act.methods.nlac.episodes import Episodes
from act.methods.nlac.replay_buffer import Transition
from act.models.chat import ChatEncoder
from act.models.tree import Continuation
from act.training.example import Example
from act.training.losses import sft_examples

TRIES = 4
"""How often each task is played, so that a state is seen with better and worse actions."""


def written_from(
    batch: Sequence[Transition],
    played: Sequence[Transition],
    world: Episodes | Answers,
    chat: ChatEncoder,
    draws: Random,
) -> list[Example]:
    """Returns SFT examples of the real future of each action in `batch`, and of its refinement.

    The refinement keeps an action that won. Any other is replaced by an action with which another
    try in `played` scored more from the same state, if there is one.
    """
    told = [(t, future) for t in batch if (future := world.as_played(t))]
    critiques = world.critiques([(t.state, t.action, future) for t, future in told])
    tried = defaultdict(list)
    for t in played:
        tried[t.state].append(t)
    texts = []
    for (t, future), critique in zip(told, critiques, strict=True):
        texts.append((t.state, world.prediction_request(t.action), future))
        better = [
            other.action
            for other in tried[t.state]
            if other.episode.score > t.episode.score and other.action != t.action
        ]
        if choices := [t.action] if t.episode.success else better:
            request = world.refinement_request(t.action, critique)
            texts.append((t.state, request, world.refinement(draws.choice(choices))))
    return sft_examples(
        Continuation(world.prompt(state, request), chat.reply(text))
        for state, request, text in texts
    )
