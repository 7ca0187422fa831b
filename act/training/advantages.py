"""Rewards into advantages."""

import statistics
from collections import defaultdict
from collections.abc import Hashable, Sequence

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


def step_advantages(
    episodes: Sequence[Sequence[Hashable]], scores: Sequence[float | None], discount: float
) -> list[list[float]]:
    """GiGPO's (arXiv 2505.10978), from the states of several episodes of one task.

    A step gets its episode's advantage, and also that of its discounted return among all the steps
    that were taken in the same state.
    """
    credit = zip(episodes, group_advantages(scores), strict=True)
    advantages = [[advantage] * len(states) for states, advantage in credit]
    visits = defaultdict(list)
    for number, (states, score) in enumerate(zip(episodes, scores, strict=True)):
        for step, state in enumerate(states if score is not None else ()):
            visits[state].append(
                (number, step, (score or 0) * discount ** (len(states) - step - 1))
            )
    for group in visits.values():
        returns = [value for *_, value in group]
        for (number, step, _), advantage in zip(group, group_advantages(returns), strict=True):
            advantages[number][step] += advantage
    return advantages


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
