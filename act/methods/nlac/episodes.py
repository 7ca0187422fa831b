"""NLAC in a simulator: the critic predicts an action's future as text, and learns by TD targets."""

import random
import re
import textwrap
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

from act.agents.rollout import ENVIRONMENT_FAILURE, collect_rollouts
from act.data.chats import after_thought
from act.data.records import Episode, Split, State
from act.envs import Task
from act.errors import InputError, SimulatorError
from act.inference.generators import TextGenerator
from act.inference.protocol import Reply, SamplingParams
from act.methods.nlac.replay_buffer import Transition
from act.methods.nlac.settings import TARGET, NlacSettings, Value
from act.models.tree import Continuation, Tokens
from act.prompts.messages import CLOSE, OPEN, parse_action, tagged
from act.training.method import TrainContext, plan_tasks

_FORM = "Outcome: score S in N steps"
_PREDICT = f"Predict the future after: {{}}\nEnd with: {_FORM}"
_BACKUP = (
    "Suppose you do this: {}\nThen you see: {}\nYou go on with: {}\nFrom there: {}\n\n"
    "Merge this into one forecast of at most three sentences, most of it about the first result. "
    f"Write it as a guess made before acting. End with: {_FORM}. S runs from 0 to 100, and N "
    "counts every action, the first too."
)
_EVALUATE = (
    "Do not act. You are considering: {}\nIts predicted future: {}\n\n"
    "Say in a few sentences whether it is the best action, why, and what might be better."
)
_REFINE = f"You considered: {{}}\nCritique: {{}}\nKeep it or replace it, in {OPEN}...{CLOSE}."
_OUTCOME = re.compile(r"outcome\W{0,4}score (\d{1,3})\b(?![.,]\d)(?: in (\d{1,4}) step)?", re.I)


class Episodes:
    """Collects NLAC's episodes in a simulator, and builds its prompts and critic targets.

    The class `Answers` does the same for single-turn questions.
    """

    def __init__(
        self, settings: NlacSettings, context: TrainContext, teacher: TextGenerator
    ) -> None:
        self._settings, self._context, self._teacher = settings, context, teacher
        self._pool = context.simulators(settings.simulators, "nlac")
        self._batches, self.steps = plan_tasks(settings, context, self._pool)
        self._dev = self._pool.envs[0].tasks("dev")[: settings.eval_episodes]
        if not self._dev:
            raise InputError(f"nlac picks its weights on dev. Give {context.data.env} dev tasks.")

    def collect(self, step: int, seed: int, tries: int = 1) -> list[Episode]:
        """Plays each of this step's tasks `tries` times, with the present policy."""
        tasks = [task for task in self._batches.at(step) for _ in range(tries)]
        return self._play(tasks, "train", self._settings.drawing(seed))

    def dev_states(self, count: int) -> list[State]:
        """Returns the first state of each of `count` dev tasks."""
        found: list[State] = []

        def note(states: Sequence[State]) -> list[tuple[None, None]]:
            found.extend(states)
            return [(None, None)] * len(states)

        list(collect_rollouts(note, self._pool, self._dev[:count], "dev", end_without_action=True))
        return found

    def dev_score(self) -> float:
        return fmean(
            episode.score for episode in self._play(self._dev, "dev", self._settings.greedy)
        )

    def draw(self, states: Sequence[State], sampling: SamplingParams) -> list[str | None]:
        """Samples the policy's action in each state."""
        drawn = self._context.policy.act(states, replace(sampling, stop=CLOSE), think=False)
        return [action for (action,) in drawn]

    def ask(
        self, generator: TextGenerator, cases: Sequence[tuple[State, str]], sampling: SamplingParams
    ) -> list[Reply]:
        return generator.ask(cases, sampling, think=False)

    def prompt(self, state: State, request: str) -> Tokens:
        """Returns the prompt tokens that show `state` to the policy and then ask `request`."""
        return self._context.renderer.asking(state, request, think=False)

    def prediction_request(self, action: str) -> str:
        return _PREDICT.format(action)

    def targets(self, transitions: Sequence[Transition]) -> list[str | None]:
        """Returns the critic's training text for each transition, by a one-step Bellman backup from
        the target network. It is None where no usable text was written."""
        greedy = self._settings.greedy
        targets = [self.as_played(t) if t.is_final else None for t in transitions]
        later = {
            i: transition.following
            for i, transition in enumerate(transitions)
            if transition.following
        }
        with self._context.learner.using(TARGET):
            drawn = zip(later, self.draw([*later.values()], greedy), strict=True)
            actions = {i: action for i, action in drawn if action}
            asked = [(later[i], self.prediction_request(action)) for i, action in actions.items()]
            replies = zip(actions, self.ask(self._context.policy, asked, greedy), strict=True)
            futures = {i: after_thought(r.text) for i, r in replies if self.value(r.text)}
            steps = [
                (transitions[i], later[i].observation, actions[i], futures[i]) for i in futures
            ]
            for i, merged in zip(futures, self._backups(steps), strict=True):
                targets[i] = merged
        return targets

    def as_played(self, transition: Transition) -> str | None:
        """Returns a critic target that is filled in from how the episode really went on."""
        episode = transition.episode
        if transition.is_final:
            return f"It ends. {_outcome(episode.score, 1)}"
        if not self._settings.templates or episode.end_reason == "no_action":
            return None
        rest = episode.steps[transition.step + 1 :]
        return self._merged(rest[0].observation, rest[0].action, _outcome(episode.score, len(rest)))

    def value(self, prediction: str) -> Value | None:
        """Parses a prediction's final outcome as (score from 0 to 1, -steps), or returns None."""
        found = _OUTCOME.findall(after_thought(prediction))
        if not found:
            return None
        score, steps = (int(number or 0) for number in found[-1])
        if score > 100 or (score and not steps):
            return None
        return score / 100, -steps if score else 0

    def critiques(self, cases: Sequence[tuple[State, str, str]]) -> list[str]:
        """Returns a critique for each state, action and predicted future."""
        if self._settings.templates:
            wins = ((self.value(future) or (0,))[0] == 1 for *_, future in cases)
            advice = ("Keep it, unless one is quicker." if won else "Change it." for won in wins)
            return [f"{case[2]} {said}" for case, said in zip(cases, advice, strict=True)]
        asked = [(state, _EVALUATE.format(action, future)) for state, action, future in cases]
        replies = self.ask(self._teacher, asked, self._settings.greedy)
        return [after_thought(reply.text) for reply in replies]

    def refinement_request(self, action: str, critique: str) -> str:
        return _REFINE.format(action, critique)

    def refinement(self, action: str) -> str:
        return tagged(action)

    def read_refinement(self, reply: Reply) -> str | None:
        return parse_action(reply.text)

    def demonstration(self, state: State, action: str) -> Continuation:
        return self._context.renderer.demonstration(state, action)

    def _backups(self, steps: Sequence[tuple[Transition, str, str, str]]) -> list[str | None]:
        """Returns each step's Bellman target as text, or None where the teacher's was unusable.

        A step is (transition, next observation, next action, future predicted for the next action).
        """
        if self._settings.templates:
            return [self._merged(*rest) for _, *rest in steps]
        asked = [
            (transition.state, _BACKUP.format(transition.action, *rest))
            for transition, *rest in steps
        ]
        replies = self.ask(self._teacher, asked, self._settings.greedy)
        return [
            after_thought(reply.text) if self.value(reply.text) and not reply.truncated else None
            for reply in replies
        ]

    def _merged(self, seen: str, action: str, future: str) -> str:
        score, steps = self.value(future) or (0, 0)
        width = self._settings.observation_chars
        gist = f"Next: {textwrap.shorten(seen, width, placeholder='')} " if width else ""
        steps = min(1 - steps, self._pool.envs[0].max_steps)
        return f"{gist}Then {action}. {_outcome(score, steps)}"

    def _play(self, tasks: Sequence[Task], split: Split, sampling: SamplingParams) -> list[Episode]:
        seeds = random.Random(sampling.seed)

        def decide(states: Sequence[State]) -> list[tuple[str | None, None]]:
            actions = self.draw(states, replace(sampling, seed=seeds.getrandbits(63), live=True))
            return [(action, None) for action in actions]

        # A step without an action would be a transition that the critic cannot be asked about.
        rollouts = collect_rollouts(decide, self._pool, tasks, split, end_without_action=True)
        played = (episode for episode, _ in rollouts)
        if episodes := [episode for episode in played if episode.end_reason != ENVIRONMENT_FAILURE]:
            return episodes
        raise SimulatorError(f"The simulator failed in all of {len(tasks)} {split} episodes.")


def _outcome(score: float, steps: int) -> str:
    points = round(100 * score)
    return f"Outcome: score {points} in {steps} steps." if points else "Outcome: score 0."
