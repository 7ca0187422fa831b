"""A reward of one's own: the stage's reward, less a cost for every character of the reply."""

from act.extend import Completion


def reward(completion: Completion) -> float | None:
    if completion.reward is None:
        return None
    return completion.reward - 0.001 * len(completion.text)
