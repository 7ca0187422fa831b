"""Measures a task model's answers after critique and revision."""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path

from act.data.chats import after_thought
from act.data.questions.folder import QuestionSet
from act.data.questions.question import Attempt
from act.errors import InputError
from act.evaluation.answers import answer_outcomes, check_attempts, reply_rows
from act.evaluation.offline import in_batches
from act.evaluation.stored import Measured
from act.evaluation.summary import CUT_OFF
from act.inference.loading import open_generator
from act.inference.protocol import SamplingParams
from act.methods.rl4f.eval_settings import Rl4fEvalSettings
from act.methods.rl4f.task_model import Advise, TaskModel, retriever, rule_of, writer_chat
from act.rewards.verifier import Verifier
from act.runtime.journal import UNKEPT


def measure(
    target: str | Path, settings: Rl4fEvalSettings, data: QuestionSet, cache: Path | None
) -> Measured:
    """Scores the task model's answers after all rounds of critique and revision.

    Scores before each round are reported too, with the suffixes `_0`, `_1` and so on.
    """
    questions = data.questions_in(settings.split)[: settings.episodes]
    measured = Measured()
    with ExitStack() as held:
        check = held.enter_context(closing(Verifier(data.checker, settings.checker_seconds)))
        generator = held.enter_context(open_generator(str(settings.task_model), settings))
        model = TaskModel(generator, data, settings, cache)
        model.require_usable(questions)
        advise = _adviser(target, settings, data, model, held)
        attempts = in_batches("First answers", questions, model.first, UNKEPT, str, Attempt)
        said = [[attempt.text] for attempt in attempts]

        def improve(batch: list[Attempt]) -> list[tuple[str, Attempt]]:
            critiques = advise(batch)
            return list(zip(critiques, model.revise(batch, critiques), strict=True))

        for done in range(settings.rounds):
            scores = check_attempts(check, attempts)
            measured.outcomes += answer_outcomes(questions, scores, data.checker, suffix=f"_{done}")
            improved = in_batches(f"Round {done + 1}", attempts, improve, UNKEPT, str, None)
            attempts = [attempt for _, attempt in improved]
            for texts, (critique, attempt) in zip(said, improved, strict=True):
                texts += [critique, attempt.text]
        scores = check_attempts(check, attempts)
        measured.caveats = generator.caveats()
    flags = [CUT_OFF if model.cut.intersection(texts) else "" for texts in said]
    measured.outcomes[:0] = answer_outcomes(questions, scores, data.checker, flags=flags)
    measured.replies = reply_rows(questions, said, scores)
    return measured


def _adviser(
    target: str | Path,
    settings: Rl4fEvalSettings,
    data: QuestionSet,
    model: TaskModel,
    held: ExitStack,
) -> Advise:
    match settings.feedback if settings.rounds else "none":
        case "none":
            return lambda attempts: [""] * len(attempts)
        case "self":
            return model.critique
        case "retrieved":
            return retriever(data)
        case "gold":
            return _gold(settings, data)
    writer = held.enter_context(open_generator(target, settings, settings.server))
    writer = writer.reserving(settings.max_critique_tokens)
    sampling = SamplingParams(settings.max_critique_tokens, temperature=0)

    def write(attempts: Sequence[Attempt]) -> list[str]:
        chats = [
            writer_chat(attempt.question.asked(data.checker), attempt.text) for attempt in attempts
        ]
        replies = writer.answer(chats, sampling, think=False)
        model.cut.update(after_thought(reply.text) for reply in replies if reply.truncated)
        return [after_thought(reply.text) for reply in replies]

    return write


def _gold(settings: Rl4fEvalSettings, data: QuestionSet) -> Advise:
    if rule := rule_of(data):
        return rule
    whole = all(question.critique for question in data.questions_in(settings.split))
    if not whole or settings.rounds > 1 or settings.first_answers != "given":
        raise InputError(
            "A file's gold critiques are about its own attempts. They need a 'critique' for every "
            "question, first_answers=given and rounds=1."
        )
    return lambda attempts: [attempt.question.critique for attempt in attempts]
