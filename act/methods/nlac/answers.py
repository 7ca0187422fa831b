"""NLAC's single-step form: the critic says whether an answer is right, and what is wrong in it."""

import re
from collections.abc import Sequence

from act.data.chats import after_thought, paragraphs, turns
from act.data.questions.question import Question
from act.data.records import Episode, State, Step
from act.errors import ActError
from act.inference.generators import TextGenerator
from act.inference.protocol import Reply, SamplingParams
from act.methods.nlac.replay_buffer import Transition
from act.methods.nlac.settings import NlacSettings, Value
from act.models.tree import Continuation, Tokens
from act.training.method import TrainContext, plan
from act.training.stage import mean

NO_ANSWER = "(no answer)"
"""What the critic is shown in place of an answer that was empty or cut off."""
_JUDGE = "An answer was:\n{}\n\nName any errors in it. End with: Correct: yes, or Correct: no."
_ERRORS = (
    "A wrong answer was:\n{}\n\nA right one is:\n{}\n\nName the errors of the first in a few "
    "sentences, as if you had not seen the second."
)
_REFINE = (
    "An answer was:\n{}\n\nCritique: {}\n\nWrite a whole answer of your own, as if for the first "
    "time. Mention neither that answer nor the critique."
)
_VERDICT = re.compile(r"correct\W{1,4}(yes|no)\b", re.I)
_HINDSIGHT = re.compile(
    r"\b(critique|feedback|(previous|earlier|original|given) (answer|attempt|solution))", re.I
)


class Answers:
    """NLAC on questions. An answer is an episode of one step, whose id is the question's index."""

    def __init__(
        self, settings: NlacSettings, context: TrainContext, teacher: TextGenerator
    ) -> None:
        self._settings, self._context, self._teacher = settings, context, teacher
        self._kind, self._checker = context.questions.checker, context.checker(settings)
        self._train = context.questions.questions_in("train")
        self._dev = context.questions.questions_in("dev")[: settings.eval_episodes]
        indices = ([index] for index in range(len(self._train)))
        self._batches, self.steps = plan(indices, settings, context, "questions")
        for generator in (context.policy, teacher):
            longest = (
                turns(paragraphs(q.asked(self._kind), _REFINE, q.solution))
                for q in (*self._train, *self._dev)
            )
            generator.require_chats_fit(longest, think=False, spare=2 * settings.max_reply_tokens)

    def collect(self, step: int, seed: int, tries: int = 1) -> list[Episode]:
        indices = [index for index in self._batches.at(step) for _ in range(tries)]
        tried = self._try([self._train[i] for i in indices], self._settings.drawing(seed))
        return [
            Episode(str(i), "train", state.goal, (Step("", answer),), "", "", score, score == 1)
            for i, (state, answer, score) in zip(indices, tried, strict=True)
            if score is not None
        ]

    def dev_states(self, count: int) -> list[State]:
        return [State(question.asked(self._kind), "") for question in self._dev[:count]]

    def dev_score(self) -> float:
        tried = self._try(self._dev, self._settings.greedy)
        if scores := [score for *_, score in tried if score is not None]:
            return mean(scores)
        raise ActError("The checker failed on every dev answer. Correct it, and run this again.")

    def draw(self, states: Sequence[State], sampling: SamplingParams) -> list[str | None]:
        chats = [turns(state.goal) for state in states]
        replies = self._context.policy.answer(chats, sampling, think=False)
        return [None if reply.truncated else after_thought(reply.text) or None for reply in replies]

    def ask(
        self, generator: TextGenerator, cases: Sequence[tuple[State, str]], sampling: SamplingParams
    ) -> list[Reply]:
        chats = [turns(paragraphs(state.goal, request)) for state, request in cases]
        return generator.answer(chats, sampling, think=False)

    def prompt(self, state: State, request: str) -> Tokens:
        return self._context.renderer.alone(turns(paragraphs(state.goal, request)), think=False)

    def prediction_request(self, action: str) -> str:
        return _JUDGE.format(action)

    def targets(self, transitions: Sequence[Transition]) -> list[str | None]:
        """Returns the critic's training text for each answer: the teacher's list of its errors, if
        any, and then the checker's verdict. It is None where the teacher's reply was truncated."""
        won = [transition.episode.success for transition in transitions]
        targets: list[str | None] = [*map(_verdict, won)]
        asked = {
            i: (transition.state, _ERRORS.format(transition.action, self._reference(transition)))
            for i, transition in enumerate(transitions)
            if not (won[i] or self._settings.templates)
        }
        replies = self.ask(self._teacher, [*asked.values()], self._settings.greedy)
        for i, reply in zip(asked, replies, strict=True):
            errors = after_thought(reply.text)
            targets[i] = None if reply.truncated else paragraphs(errors, _verdict(False))
        return targets

    def as_played(self, transition: Transition) -> str | None:
        return _verdict(transition.episode.success) if self._settings.templates else None

    def value(self, prediction: str) -> Value | None:
        found = _VERDICT.findall(after_thought(prediction))
        return (float(found[-1].lower() == "yes"), 0) if found else None

    def critiques(self, cases: Sequence[tuple[State, str, str]]) -> list[str]:
        return [prediction for *_, prediction in cases]

    def refinement_request(self, action: str, critique: str) -> str:
        return _REFINE.format(action, critique)

    def refinement(self, action: str) -> str:
        return action

    def read_refinement(self, reply: Reply) -> str | None:
        said = after_thought(reply.text)
        return None if reply.truncated or _HINDSIGHT.search(said) else said or None

    def demonstration(self, state: State, action: str) -> Continuation:
        renderer = self._context.renderer
        prompt = renderer.alone(turns(state.goal), think=False)
        return Continuation(prompt, renderer.chat.reply(action))

    def _reference(self, transition: Transition) -> str:
        return self._train[int(transition.episode.id)].reply(self._kind)

    def _try(
        self, questions: Sequence[Question], sampling: SamplingParams
    ) -> list[tuple[State, str, float | None]]:
        states = [State(question.asked(self._kind), "") for question in questions]
        answers = [answer or NO_ANSWER for answer in self.draw(states, sampling)]
        scores = self._checker.scores(list(zip(questions, answers, strict=True)))
        return list(zip(states, answers, scores, strict=True))


def _verdict(right: bool) -> str:
    return f"Correct: {'yes' if right else 'no'}"
