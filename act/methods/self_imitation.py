"""Self-imitation: play, keep the wins with their loops cut out, train on them, and repeat."""

from collections.abc import Sequence
from dataclasses import replace

from act.data.records import Episode, Step, normalise
from act.envs import Env, Task
from act.training.method import Method, TrainContext
from act.training.rounds import Lesson, Rounds, RoundSettings


class SelfImitation(Rounds):
    def __init__(self, settings: RoundSettings, context: TrainContext) -> None:
        super().__init__(settings, context, "self-imitation")

    def lesson(self, env: Env, task: Task, episode: Episode) -> Lesson | None:
        """Two states can look alike and differ, so a shorter way counts only if it wins too."""
        if not episode.success:
            return None
        shorter = without_loops(episode.steps)
        if len(shorter) < len(episode.steps):
            seen, steps = env.reset(task), []
            for action in shorter:
                if not seen.done:
                    steps.append(Step(seen.text, action, seen.admissible))
                    seen = env.step(action)
            if seen.success:
                cut = replace(episode, steps=tuple(steps))
                return Lesson.of(cut, _loop_starts(steps, episode.steps))
        return Lesson.of(episode)

    def keep(self, lessons: Sequence[Lesson]) -> dict[str, float]:
        """A task keeps its shortest win, so that easy tasks do not crowd out the others."""
        best = {one.episode.id: one for one in self.lessons}
        for one in lessons:
            if len(one.actions) <= len(best.get(one.episode.id, one).actions):
                best[one.episode.id] = one
        self.lessons = list(best.values())
        return {"tasks_won": len(best)}


def without_loops(steps: Sequence[Step]) -> list[str]:
    """The actions, less invalid ones and those between two visits of one state."""
    kept: dict[object, str] = {}
    for step in steps:
        valid = step.admissible is None or normalise(step.action) in map(normalise, step.admissible)
        if step.action and valid:
            state = step.observation, step.admissible
            while state in kept:
                kept.popitem()
            kept[state] = step.action
    return list(kept.values())


def _loop_starts(kept: Sequence[Step], played: Sequence[Step]) -> dict[int, str]:
    """For each kept step, what the agent first did in that state, if it was something else."""
    first = {(step.observation, step.admissible): step.action for step in reversed(played)}
    tried = (first.get((step.observation, step.admissible), "") for step in kept)
    return {
        index: action
        for index, (step, action) in enumerate(zip(kept, tried, strict=True))
        if normalise(action) not in ("", normalise(step.action))
    }


METHOD = Method(RoundSettings, SelfImitation, measures=("action", "live"))
