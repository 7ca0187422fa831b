"""DAgger (Ross et al., 2011): the agent plays, and the expert labels the states that it reaches.

The agent alone chooses where to go, which is the paper's variant without a mixture.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, cast

from act.data.pairs import write_pairs
from act.data.records import Episode, Pair, normalise
from act.envs import Env, Task
from act.errors import InputError
from act.runtime.console import notice
from act.training.method import Method, TrainContext
from act.training.rounds import Lesson, Rounds, RoundSettings
from act.training.stage import Update


class Dagger(Rounds):
    def __init__(self, settings: RoundSettings, context: TrainContext) -> None:
        super().__init__(settings, context, "dagger")
        if not hasattr(self.pool.envs[0], "advise"):
            raise InputError(
                f"dagger asks the expert in the agent's own states, and {context.data.env} has no "
                "advise(). Add that method, or use --stage self-imitation."
            )

    def lesson(self, env: Env, task: Task, episode: Episode) -> Lesson | None:
        seen, advice = env.reset(task), list[str | None]()
        for step in episode.steps:
            advice.append(None if seen.done else cast(Any, env).advise())
            if step.action and not seen.done:
                seen = env.step(step.action)
        return Lesson(episode, tuple(advice))

    def keep(self, lessons: Sequence[Lesson]) -> dict[str, float]:
        labels = sum(action is not None for one in lessons for action in one.actions)
        differing = sum(len(_disagreements(one)) for one in lessons)
        return super().keep(lessons) | {"expert_labels": labels, "disagreements": differing}

    def updates(self, step: int) -> Iterator[Update]:
        yield from super().updates(step)
        if step == self.steps - 1 and not (self.context.folder / "pairs").exists():
            self._write_pairs()

    def _write_pairs(self) -> None:
        """The data's own pairs and the disagreements, for a critic or DPO to learn from."""
        data = self.context.data
        episodes, pairs = list(data.episodes.values()), list(data.pairs)
        for number, one in enumerate(self.lessons):
            history = tuple(replace(step, masked=True) for step in one.episode.steps)
            for index, advice in _disagreements(one):
                steps = (*history[:index], replace(history[index], action=advice, masked=False))
                name = f"{one.episode.id}@{number}.{index}"
                episodes.append(replace(one.episode, id=name, steps=steps))
                pairs.append(Pair(name, index, "train", advice, history[index].action, "policy"))
        manifest = {key: value for key, value in data.manifest.items() if key != "kept"}
        folder = write_pairs(self.context.folder / "pairs", episodes, pairs, manifest).folder
        notice(f"{folder} has {len(pairs) - len(data.pairs):,} more pairs than {data.folder}.")


def _disagreements(lesson: Lesson) -> list[tuple[int, str]]:
    places = enumerate(zip(lesson.episode.steps, lesson.actions, strict=True))
    return [
        (index, advice)
        for index, (step, advice) in places
        if advice and step.action and normalise(advice) != normalise(step.action)
    ]


METHOD = Method(RoundSettings, Dagger, measures=("action", "live"))
