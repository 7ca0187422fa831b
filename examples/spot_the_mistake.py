"""A variant of ACT: GRPO teaches the critic to name the worse of two actions by its number."""

import re
from collections.abc import Iterator
from random import Random

from act.extend import (
    Group,
    Grpo,
    GrpoSettings,
    Method,
    Stateless,
    TrainContext,
    Update,
    plan_pairs,
)

QUESTION = "One of these is a mistake.\n1. {}\n2. {}\nThink, and end with the mistake's number."


def reward(reply: str, mistake: str) -> float:
    numbers = re.findall(r"[12]", reply)
    if not numbers:
        return -0.5
    return 1.0 if numbers[-1] == mistake else 0.0


class SpotTheMistake(Stateless):
    def __init__(self, settings: GrpoSettings, context: TrainContext) -> None:
        self.seed, self.data = settings.seed, context.data
        self.grpo = Grpo(settings, context)
        self.batches, self.steps = plan_pairs(settings, context)

    def updates(self, step: int) -> Iterator[Update]:
        draws, prompts, mistakes = Random(f"{self.seed}/order/{step}"), [], []
        for pair in self.batches.at(step):
            order = draws.sample([pair.expert, pair.alternative], 2)
            question = QUESTION.format(*order)
            prompts.append(self.grpo.encode(self.data.state(pair), question, think=True))
            mistakes.append(str(order.index(pair.alternative) + 1))
        replies = self.grpo.sample(prompts, seed=f"{self.seed}/{step}")
        groups = [
            Group(prompt, samples, [reward(sample.text, mistake) for sample in samples])
            for prompt, samples, mistake in zip(prompts, replies, mistakes, strict=True)
        ]
        yield self.grpo.update(groups)


METHOD = Method(GrpoSettings, SpotTheMistake, measures=("action", "live"))
