"""Measures a model's answers to single-turn questions."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

from act.config.evaluation import EvalSettings
from act.data.chats import turns
from act.data.questions.question import BOXED, Attempt, Question, final_answer
from act.errors import ActError
from act.evaluation.offline import in_batches
from act.evaluation.stored import Measured
from act.evaluation.summary import Outcome
from act.inference.loading import open_generator
from act.inference.protocol import Reply, SamplingParams
from act.rewards.verifier import Verifier
from act.runtime.console import notice
from act.runtime.journal import Journal


def measure_answers(
    target: str | Path,
    settings: EvalSettings,
    questions: Sequence[Question],
    checker: str,
    journal: Journal,
    metric: str = "answer_accuracy",
) -> Measured:
    chats = [turns(question.asked(checker)) for question in questions]
    with ExitStack() as held:
        check = held.enter_context(closing(Verifier(checker, settings.checker_seconds)))
        generator = held.enter_context(open_generator(target, settings))
        generator = generator.reserving(settings.max_reply_tokens)
        generator.require_chats_fit(chats, settings.think)
        sampling = SamplingParams(settings.max_reply_tokens, temperature=0)
        answer = partial(generator.answer, sampling=sampling, think=settings.think)
        replies = in_batches("Answering questions", chats, answer, journal, str, Reply)
        attempts = [Attempt(q, reply.text) for q, reply in zip(questions, replies, strict=True)]
        scores = check_attempts(check, attempts)
    lost = Counter(
        "hit max_reply_tokens" if reply.truncated else "boxed no answer"
        for reply in replies
        if (final_answer(reply.text) is None if checker in BOXED else reply.truncated)
    )
    if lost:
        reasons = ", ".join(f"{count} {reason}" for reason, count in lost.items())
        notice(f"Of {len(replies)} replies, {reasons}: scored as they stand.")
    outcomes = list(answer_outcomes(questions, scores, checker, metric))
    return Measured(outcomes, replies=reply_rows(questions, [[r.text] for r in replies], scores))


def check_attempts(checker: Verifier, attempts: Sequence[Attempt]) -> list[float | None]:
    scores = checker.scores([(attempt.question, attempt.text) for attempt in attempts])
    if all(score is None for score in scores):
        raise ActError("The checker failed on every reply, so nothing was measured.")
    return scores


def answer_outcomes(
    questions: Sequence[Question],
    scores: Sequence[float | None],
    checker: str,
    metric: str = "answer_accuracy",
    suffix: str = "",
) -> Iterator[Outcome]:
    """A question whose check failed is left out. Rows that ask the same are one episode."""
    firsts: dict[object, int] = {}
    for number, (question, score) in enumerate(zip(questions, scores, strict=True), start=1):
        first = firsts.setdefault((question.text, question.choices), number)
        where, step = (str(first), question.subject), None if first == number else number
        if score is not None:
            yield Outcome(metric + suffix, *where, float(score == 1), step)
            if checker not in (*BOXED, "exact"):
                yield Outcome(f"answer_score{suffix}", *where, score, step)


def reply_rows(
    questions: Sequence[Question], said: Sequence[list[str]], scores: Sequence[float | None]
) -> list[dict[str, object]]:
    return [
        {"episode_id": str(number), "question": question.text, "answer": question.answer}
        | {"replies": replies, "value": score}
        for number, (question, replies, score) in enumerate(
            zip(questions, said, scores, strict=True), start=1
        )
    ]
