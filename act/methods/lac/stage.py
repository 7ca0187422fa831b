"""LAC's optional fine-tuning, on reflections, next observations and verdicts on actions.

The LAC paper trains on episodes that were annotated by hand. Here the simulator gives the verdicts.
Each step of an episode that the expert won is GOOD. To label a pair's alternative action, it is
played in place of the expert's. It is GOOD if the expert's later actions then still win. It is a
detour if they win only after the replaced action is played too, and BAD otherwise. A detour is
labelled UNKNOWN, or BAD with `detours=bad`. In an episode that an agent played and the expert
corrected, the expert's actions are GOOD and the agent's mistakes are BAD.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from random import Random
from typing import Literal, NamedTuple

from pydantic import Field, NonNegativeInt

from act.data.records import Episode
from act.envs import Env, Observation, Task
from act.envs.replay import carry_on, replay, tasks_of
from act.errors import SimulatorError
from act.methods.lac.transcript import (
    ACTION,
    BAD,
    GOOD,
    REFLECTION,
    RESULT,
    UNKNOWN,
    VERDICT,
    Line,
    Transcript,
    readable,
)
from act.models.tree import Continuation
from act.runtime.console import notice
from act.training.example import Example
from act.training.losses import NllLoss
from act.training.method import Method, TrainContext, plan_labelled
from act.training.preconditions import PreconditionSettings
from act.training.settings import SimulatorSettings, SupervisedSettings
from act.training.stage import SAMPLES_LOGGED_PER_STEP, Stateless, Update

_FEWEST_UNKNOWN = 0.05


class LacSettings(SupervisedSettings, SimulatorSettings, PreconditionSettings):
    reflection: bool = True
    """The critic learns to write a reflection before each verdict."""
    imagined_steps: NonNegativeInt = Field(4, le=1000)
    """How many steps the critic may imagine after a candidate. With 0 it imagines none."""
    detours: Literal["unknown", "bad"] = "unknown"
    """The verdict for an alternative that only wastes a step."""


class Labelled(NamedTuple):
    """One training step's transcript `lines`, ending in its verdict, and the steps `before` it."""

    before: Sequence[list[Line]]
    lines: list[Line]


class Lac(Stateless):
    def __init__(self, settings: LacSettings, context: TrainContext) -> None:
        self._settings, self._transcript = settings, Transcript(context.renderer)
        self._batches, self.steps = plan_labelled(settings, context)
        self._data, self._context = context.data, context
        self._pool = context.simulators(settings.simulators, "lac")
        self._tasks = tasks_of(self._pool.envs[0], context.data.episodes_in("train"))

    def unmet_precondition(self, step: int, items: int) -> str | None:
        """Checks that the verdicts hold something that the starting model does not know. They do in
        a state that has a BAD action, unless the model gives the others most of its probability."""
        if step:
            return None
        data, renderer = self._data, self._context.renderer
        steps = ((e, i) for e in data.episodes_in("dev") for i in range(len(e.steps)))
        places = [place for place in steps if len(data.labels(*place)) > 1]
        places = Random(self._settings.seed).sample(places, min(items, len(places)))
        self._tasks |= tasks_of(self._pool.envs[0], (episode for episode, _ in places))
        found = [(e, one) for e, steps in self._labelled(places).items() for one in steps]
        if not found:
            notice(f"{data.folder} has no dev pair to replay, so LAC's precondition is unchecked.")
            return None
        replies = [renderer.demonstration(e.state(len(s.before)), s.lines[0][1]) for e, s in found]
        safe, risky = defaultdict[tuple[str, int], float](float), set()
        for (episode, one), scores in zip(found, self._context.learner.score(replies), strict=True):
            state, is_bad = (episode.id, len(one.before)), one.lines[-1][1] == BAD
            safe[state] += 0 if is_bad else float(scores.sum().exp())
            risky |= {state} if is_bad else set()
        unknown = sum(safe[state] < 0.5 for state in risky)
        said = (
            f"Of {len(safe)} dev states, {len(risky)} have a BAD action, and in {unknown} of those "
            "the starting model is not sure of a better one"
        )
        if unknown >= _FEWEST_UNKNOWN * len(safe):
            notice(f"{said}.")
            return None
        return (
            f"{said}. So a critic would learn little that it does not know. Build the pairs from "
            "the policy's own mistakes with --mine, or set detours=bad if mistakes can be undone."
        )

    def updates(self, step: int) -> Iterator[Update]:
        played = self._labelled(self._batches.at(step))
        found = [(episode, labelled) for episode, steps in played.items() for labelled in steps]
        verdicts = [labelled.lines[-1][1] for _, labelled in found]
        metrics = {verdict.lower(): verdicts.count(verdict) for verdict in (GOOD, BAD, UNKNOWN)}
        logged = [{"episode_id": e.id, "text": readable(labelled.lines)} for e, labelled in found]
        yield Update(
            [
                example
                for episode, labelled in found
                for example in self._examples(episode, labelled)
            ],
            metrics=metrics | {"unreplayable": sum(not steps for steps in played.values())},
            samples=logged[:SAMPLES_LOGGED_PER_STEP],
        )

    def _labelled(self, places: Iterable[tuple[Episode, int]]) -> dict[Episode, list[Labelled]]:
        wanted = defaultdict(list)
        for episode, index in places:
            wanted[episode].append(index)
        played = self._pool.each(lambda env, item: self._label(env, *item), wanted.items())
        return dict(zip(wanted, played, strict=True))

    def _examples(self, episode: Episode, step: Labelled) -> Iterator[Example]:
        """Yields one SFT example per transcript line of `step`.

        A long observation thus weighs no more than one token of a verdict. A verdict's loss is
        summed over its tokens, since a mean would bias Q towards the verdict that has fewest.
        """
        transcript, imagined = self._transcript, self._settings.imagined_steps
        lines = [line for line in step.lines if imagined or line[0] != RESULT]
        prompt = transcript.encode(episode.state(0), step.before, len(transcript.lines(lines)))
        # Actions are written only from the second imagined step on, and should be good ones.
        acts = imagined > 1 and lines[-1] == (VERDICT, GOOD)
        for field, text in lines:
            if field != ACTION or acts:
                reply = Continuation(prompt + transcript.label(field), transcript.text(text))
                yield Example((reply,), NllLoss(), len(reply.tokens) if field == VERDICT else 1)
            prompt += transcript.lines([(field, text)])

    def _label(self, env: Env, episode: Episode, indices: Sequence[int]) -> list[Labelled]:
        """Labels the steps at `indices` with verdicts by replaying the episode. Returns nothing if
        the simulator fails or an expert's episode does not win."""
        task, actions = self._tasks[episode.id], [step.action for step in episode.steps]
        try:
            if any(step.masked for step in episode.steps):
                return self._label_played(env, episode, indices)
            seen = [env.reset(task)]
            seen += (env.step(action) for action in actions if not seen[-1].done)
            if len(seen) <= len(actions) or not seen[-1].success:
                return []
            expert = [self._lines(a, *seen[i : i + 2], verdict=GOOD) for i, a in enumerate(actions)]
            # Match the history at inference, which has verdicts only if it has reflections.
            history = [lines if self._settings.reflection else lines[:2] for lines in expert]
            found = [Labelled(history[:i], expert[i]) for i in indices]
            for i in indices:
                for other in (pair.alternative for pair in self._data.pairs_at(episode.id, i)):
                    after, verdict = _tried(env, task, [*actions[:i], other], actions[i:])
                    if verdict == UNKNOWN and self._settings.detours == "bad":
                        verdict = BAD
                    lines = self._lines(other, seen[i], after, verdict=verdict)
                    found.append(Labelled(history[:i], lines))
        except SimulatorError:
            return []
        return found

    def _label_played(self, env: Env, episode: Episode, indices: Sequence[int]) -> list[Labelled]:
        task, actions = self._tasks[episode.id], [step.action for step in episode.steps]
        seen = [replay(env, task, ())]
        seen += (carry_on(env, seen[-1], [action]) for action in actions)
        history = []
        for i, action in enumerate(actions):
            right = self._data.labels(episode, i).get(action)
            verdict = UNKNOWN if right is None else GOOD if right else BAD
            lines = self._lines(action, seen[i].seen, seen[i + 1].seen, verdict=verdict)
            history.append(lines if self._settings.reflection else lines[:2])
        found = []
        for i in indices:
            for action, right in self._data.labels(episode, i).items():
                after = replay(env, task, [*actions[:i], action]).seen
                lines = self._lines(action, seen[i].seen, after, verdict=GOOD if right else BAD)
                found.append(Labelled(history[:i], lines))
        return found

    def _lines(
        self, action: str, before: Observation, after: Observation, *, verdict: str
    ) -> list[Line]:
        reflection = [(REFLECTION, _reflection(before, after))] if self._settings.reflection else []
        return [(ACTION, action), (RESULT, after.text), *reflection, (VERDICT, verdict)]


def _tried(
    env: Env, task: Task, actions: Sequence[str], rest: Sequence[str]
) -> tuple[Observation, str]:
    """Tests an alternative action in the simulator, and returns its observation and verdict.

    `actions` ends with the alternative, and `rest` has the expert's actions from that step on. The
    verdict is GOOD if `rest[1:]` then wins, UNKNOWN if all of `rest` does, and else BAD.
    """
    for verdict, going_on in ((GOOD, rest[1:]), (UNKNOWN, rest)):
        after = replay(env, task, actions)
        if carry_on(env, after, going_on).seen.success:
            return after.seen, verdict
        if after.seen.done:
            break
    return after.seen, BAD


def _reflection(before: Observation, after: Observation) -> str:
    if after.done:
        return "The task is done." if after.success else "The task is lost."
    if after.score != before.score:
        return "The score rose." if after.score > before.score else "The score fell."
    return "Nothing changed." if after.text == before.text else "The task goes on."


METHOD = Method(LacSettings, Lac, measures=("action", "live"))
