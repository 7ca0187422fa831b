"""Single-turn tasks: a model's own answers, or a task model's after critique and revision."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

from act.agents.repair import Attempt, TaskModel, retriever, writer_chat
from act.config.evaluation import EvalSettings
from act.data.chats import after_thought, turns
from act.data.questions.folder import QuestionSet
from act.data.questions.question import BOXED, Question, final_answer
from act.errors import ActError, InputError
from act.evaluation.offline import in_batches
from act.evaluation.stored import Measured
from act.evaluation.summary import Outcome
from act.inference.generators import open_generator, require_fit
from act.inference.protocol import Reply, SamplingParams
from act.rewards import sorting
from act.rewards.verifier import Verifier
from act.runtime.console import notice
from act.runtime.journal import UNKEPT, Journal

Advise = Callable[[Sequence[Attempt]], list[str]]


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
        require_fit(generator, chats, settings.think)
        sampling = SamplingParams(settings.max_reply_tokens, temperature=0)
        answer = partial(generator.answer, sampling=sampling, think=settings.think)
        replies = in_batches("Answering questions", chats, answer, journal, str, Reply)
        attempts = [Attempt(q, reply.text) for q, reply in zip(questions, replies, strict=True)]
        scores = _scores(check, attempts)
    lost = Counter(
        "hit max_reply_tokens" if reply.truncated else "boxed no answer"
        for reply in replies
        if (final_answer(reply.text) is None if checker in BOXED else reply.truncated)
    )
    if lost:
        reasons = ", ".join(f"{count} {reason}" for reason, count in lost.items())
        notice(f"Of {len(replies)} replies, {reasons}: scored as they stand.")
    outcomes = list(_outcomes(questions, scores, checker, metric))
    return Measured(outcomes, replies=_shown(questions, [[r.text] for r in replies], scores))


def measure_repairs(
    target: str | Path, settings: EvalSettings, data: QuestionSet, cache: Path | None
) -> Measured:
    """Earlier rounds get metrics of their own, which end in their number. 0 is the first answer."""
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
            scores = _scores(check, attempts)
            measured.outcomes += _outcomes(questions, scores, data.checker, suffix=f"_{done}")
            improved = in_batches(f"Round {done + 1}", attempts, improve, UNKEPT, str, None)
            attempts = [attempt for _, attempt in improved]
            for texts, (critique, attempt) in zip(said, improved, strict=True):
                texts += [critique, attempt.text]
        scores = _scores(check, attempts)
    if model.truncated:
        notice(f"{model.truncated} of the task model's replies were cut at their limit of tokens.")
    measured.outcomes[:0] = _outcomes(questions, scores, data.checker)
    measured.replies = _shown(questions, said, scores)
    return measured


def _adviser(
    target: str | Path, settings: EvalSettings, data: QuestionSet, model: TaskModel, held: ExitStack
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
    writer = held.enter_context(open_generator(target, settings))
    writer = writer.reserving(settings.max_critique_tokens)
    sampling = SamplingParams(settings.max_critique_tokens, temperature=0)

    def write(attempts: Sequence[Attempt]) -> list[str]:
        chats = [writer_chat(one.question.asked(data.checker), one.text) for one in attempts]
        replies = writer.answer(chats, sampling, think=False)
        if cut := sum(reply.truncated for reply in replies):
            notice(f"{cut} of {len(replies)} critiques were cut at max_critique_tokens.")
        return [after_thought(reply.text) for reply in replies]

    return write


def _gold(settings: EvalSettings, data: QuestionSet) -> Advise:
    if data.manifest.get("settings", {}).get("generate") == sorting.NAME:
        return lambda attempts: [sorting.critique(a.text, a.question.answer) for a in attempts]
    whole = all(question.critique for question in data.questions_in(settings.split))
    if not whole or settings.rounds > 1 or settings.first_answers != "given":
        raise InputError(
            "A file's gold critiques are about its own attempts. They need a 'critique' for every "
            "question, first_answers=given and rounds=1."
        )
    return lambda attempts: [attempt.question.critique for attempt in attempts]


def _scores(checker: Verifier, attempts: Sequence[Attempt]) -> list[float | None]:
    scores = checker.scores([(attempt.question, attempt.text) for attempt in attempts])
    if all(score is None for score in scores):
        raise ActError("The checker failed on every reply, so nothing was measured.")
    return scores


def _outcomes(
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


def _shown(
    questions: Sequence[Question], said: Sequence[list[str]], scores: Sequence[float | None]
) -> list[dict[str, object]]:
    return [
        {"episode_id": str(number), "question": question.text, "answer": question.answer}
        | {"replies": replies, "value": score}
        for number, (question, replies, score) in enumerate(
            zip(questions, said, scores, strict=True), start=1
        )
    ]
