"""Tries a model on a pairs folder, without training it."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from sys import maxsize

from act.pairs import PairSet
from act.prompts import both_orders
from act.records import Pair
from act.rewards import judgment_reward
from act.runs import model_source
from act.sampling.local import LocalSampler
from act.sampling.protocol import Sampling
from act.settings import ModelSettings


@dataclass(frozen=True)
class Trial:
    """Each episode's last prompt in tokens, uncut; and the rewards of each pair's group."""

    episode_tokens: list[int]
    token_limit: int
    rewards: list[list[float]]


def try_model(
    source: str, settings: ModelSettings, sampling: Sampling, data: PairSet, pairs: Sequence[Pair]
) -> Trial:
    """Samples each pair's group as the reasoned judge's first step would."""
    model = settings.load(model_source(source))
    prompter = settings.prompter(model)
    prompter.reserve(sampling.max_tokens)
    uncut = replace(prompter, max_tokens=maxsize, context_tokens=None)
    sizes = [len(uncut.acting(e.state(len(e.steps) - 1))) for e in data.episodes.values()]
    prompter.require_pairs_fit(data.episodes, pairs, "reasoned")
    draw = random.Random(settings.seed).choice
    prompts = [prompter.judging(data.state(p), draw(both_orders(p)), "reasoned") for p in pairs]
    groups = LocalSampler(model, settings.samples_per_batch).sample(prompts, sampling)
    rewards = [
        [judgment_reward(prompter.read_reasoned(one.text), pair, data.state(pair)) for one in group]
        for pair, group in zip(pairs, groups, strict=True)
    ]
    return Trial(sizes, prompter.max_tokens, rewards)
