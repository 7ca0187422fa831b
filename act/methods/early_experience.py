"""Early Experience's self-reflection (arXiv 2510.08558), a baseline.

Both actions of a pair are played, and a model explains from what followed why the expert's is
better. Unlike the paper, explanation and action are imitated under the prompt that asks for
reasoning, and the bare action under the plain one, so that one prompt never has two kinds of reply.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from pydantic import PositiveInt

from act.config.settings import ModelName, Simulators, TrainSettings
from act.data.chats import after_thought
from act.data.records import Pair, State
from act.envs import Env
from act.envs.replay import replay, tasks_of
from act.errors import ActError, SimulatorError
from act.inference.generators import TextGenerator
from act.inference.loading import open_generator
from act.inference.protocol import Reply, SamplingParams
from act.models.tree import Continuation
from act.prompts.messages import OPEN, explanation_request
from act.runtime.console import notice, progress
from act.runtime.journal import Cache
from act.training.losses import sft_examples
from act.training.method import Method, TrainContext, plan_states
from act.training.stage import Update

_PAIRS_PER_CALL = 32
_LOGGED_PER_STEP = 2


class EarlyExperienceSettings(TrainSettings):
    teacher: ModelName | None = None
    """The model, run or endpoint that writes the explanations. Unset, it is the policy."""
    max_reply_tokens: PositiveInt = 512
    """The longest explanation."""
    simulators: Simulators = 8
    """How many episodes are played side by side."""


class EarlyExperience:
    """Explanations are written once, before the first update, into the run's cache."""

    def __init__(self, settings: EarlyExperienceSettings, context: TrainContext) -> None:
        context = context.reserving(settings.max_reply_tokens)
        self._settings, self._context = settings, context
        self._batches, self.steps = plan_states(settings, context, think=True)
        self._pool = context.simulators(settings.simulators, "early-experience")
        self._tasks = tasks_of(self._pool.envs[0], context.data.episodes_in("train"))
        self._explained: dict[str, list[str]] | None = None

    def state_dict(self) -> dict[str, Any]:
        return {"explained": self._explained}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._explained = state["explained"]

    def updates(self, step: int) -> Iterator[Update]:
        if self._explained is None:
            self._explained = self._explanations()
        renderer = self._context.renderer
        replies, logged = [], []
        for episode, i in self._batches.at(step):
            state, action = episode.state(i), episode.steps[i].action
            replies.append(renderer.demonstration(state, action))
            for text in self._explained.get(f"{i}/{episode.id}", ()):
                prompt = renderer.acting(state, think=True)
                replies.append(Continuation(prompt, renderer.reasoned_answer(text, action)))
                logged.append({"episode_id": episode.id, "step": i, "explanation": text})
        examples = sft_examples(replies)
        metrics = {"explanations": len(logged)}
        yield Update(examples, metrics=metrics, samples=logged[:_LOGGED_PER_STEP])

    def _explanations(self) -> dict[str, list[str]]:
        """Another model is held only during this call, so its memory is free for training."""
        if self._settings.teacher:
            with open_generator(self._settings.teacher, self._settings) as generator:
                return self._explain_all(generator)
        return self._explain_all(self._context.policy)

    def _explain_all(self, generator: TextGenerator) -> dict[str, list[str]]:
        settings, data = self._settings, self._context.data
        steps = range(min(self.steps, self._batches.steps_per_epoch))
        visited = {(episode.id, i) for step in steps for episode, i in self._batches.at(step)}
        pairs = [p for p in data.pairs_in("train") if (p.episode_id, p.step) in visited]
        generator = generator.reserving(settings.max_reply_tokens)
        sampling = SamplingParams(settings.max_reply_tokens, temperature=0, stop=OPEN)
        explained, lost = defaultdict(list), Counter[str]()

        def explain(waiting: list[Pair]) -> Iterator[tuple[str, str]]:
            """Each pair's explanation, or else why it has none."""
            with progress("Explaining pairs", len(waiting)) as advance:
                for start in range(0, len(waiting), _PAIRS_PER_CALL):
                    batch = waiting[start : start + _PAIRS_PER_CALL]
                    asked = self._questions(batch)
                    replies = generator.ask(list(asked.values()), sampling, think=False)
                    said = dict(zip(asked, replies, strict=True))
                    yield from (_explanation(said.get(pair)) for pair in batch)
                    advance(len(batch))

        journal = Cache(self._context.folder / "cache", "explanations")
        found = journal.each(pairs, lambda pair: pair, tuple[str, str], explain)
        for pair, (text, fault) in zip(pairs, found, strict=True):
            if fault:
                lost[fault] += 1
            else:
                explained[f"{pair.step}/{pair.episode_id}"].append(text)
        reasons = ", ".join(f"{count} {reason}" for reason, count in (+lost).items())
        if not explained:
            raise ActError(
                f"None of {len(pairs)} pairs got an explanation ({reasons}). Raise "
                "max_reply_tokens, or name an abler model with --set teacher=MODEL."
            )
        if reasons:
            notice(f"{lost.total()} of {len(pairs)} pairs got no explanation: {reasons}.")
        return dict(explained)

    def _questions(self, pairs: Sequence[Pair]) -> dict[Pair, tuple[State, str]]:
        found = self._pool.each(self._consequences, pairs)
        return {
            pair: (self._context.data.state(pair), explanation_request(pair, seen))
            for pair, seen in zip(pairs, found, strict=True)
            if seen is not None
        }

    def _consequences(self, env: Env, pair: Pair) -> tuple[str, str] | None:
        """What follows the expert's action, and what follows the alternative."""
        steps = self._context.data.episodes[pair.episode_id].steps
        before = [step.action for step in steps[: pair.step]]
        after = partial(replay, env, self._tasks[pair.episode_id])
        try:
            other = after([*before, pair.alternative]).seen.text
            if pair.step + 1 < len(steps):
                return steps[pair.step + 1].observation, other
            return after([*before, pair.expert]).seen.text, other
        except SimulatorError:
            return None


def _explanation(reply: Reply | None) -> tuple[str, str]:
    if reply is None:
        return "", "the simulator failed"
    text = after_thought(reply.text).partition(OPEN)[0].strip()
    return text, "hit max_reply_tokens" if reply.truncated else "" if text else "empty"


METHOD = Method(EarlyExperienceSettings, EarlyExperience, measures=("action", "live"))
