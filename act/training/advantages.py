"""Rewards into advantages."""

import statistics
from collections.abc import Sequence

_EPSILON = 1e-6


def group_advantages(rewards: Sequence[float | None], standardise: bool = True) -> list[float]:
    """(reward - mean) / (standard deviation + 1e-6) within one group, with Bessel's correction.

    A missing reward takes no part and gets 0. `statistics` is exact, so equal rewards give 0.
    """
    known = [reward for reward in rewards if reward is not None]
    if len(known) < 2:
        return [0.0] * len(rewards)
    mean, spread = statistics.mean(known), statistics.stdev(known) + _EPSILON if standardise else 1
    return [0.0 if reward is None else (reward - mean) / spread for reward in rewards]


def generalised_advantages(
    rewards: Sequence[float], values: Sequence[float], discount: float, decay: float
) -> list[float]:
    """GAE over one reply's tokens, with `decay` as λ. Nothing follows the last token."""
    advantages, following, next_value = [], 0.0, 0.0
    for reward, value in zip(reversed(rewards), reversed(values), strict=True):
        following = reward + discount * next_value - value + discount * decay * following
        advantages.append(following)
        next_value = value
    return advantages[::-1]
