"""Checks on `dev` that a critique can earn RL4F's writer anything.

Each check returns what is wrong, with the remedy, or else None.
"""

from collections.abc import Callable, Sequence

from act.data.chats import after_thought
from act.data.questions.question import Attempt, Question
from act.inference.protocol import Sample
from act.methods.rl4f.task_model import Advise, TaskModel
from act.rewards.verifier import Verifier
from act.runtime.console import notice


def ignores_critiques(
    model: TaskModel, checker: Verifier, questions: Sequence[Question], rule: Advise | None
) -> str | None:
    """Checks that correct critiques of wrong answers help more often than they harm.

    They are of the task model's own answers where a rule can write them, and else the data's own.
    """
    given = [Attempt(question, question.attempt) for question in questions if question.critique]
    wrong = _wrong(checker, model.first(questions) if rule else given)
    if not wrong:
        notice("No wrong answer on dev has a critique, to test the task model with.")
        return None
    critiques = rule(wrong) if rule else [attempt.question.critique for attempt in wrong]
    helped, harmed = _effects(model, checker, wrong, critiques)
    said = (
        f"Correct critiques help the task model with {helped} of {len(wrong)} wrong answers on dev"
    )
    if helped > harmed:
        notice(f"{said}, and harm it with {harmed}.")
        return None
    return (
        f"{said}, and harm it with {harmed}, so it does not follow them. Choose a stronger "
        "task_model, raise shots or max_answer_tokens, or write plainer critiques."
    )


def misses_errors(
    model: TaskModel,
    checker: Verifier,
    questions: Sequence[Question],
    write: Callable[[Sequence[Attempt]], list[Sample]],
) -> str | None:
    """Checks that the writer sometimes samples a critique that helps with a wrong answer."""
    wrong = _wrong(checker, model.first(questions))
    if not wrong:
        return (
            f"The task model answers all of {len(questions)} dev questions rightly, so there is "
            "nothing to critique. Use harder questions, or raise precondition_items."
        )
    helped, _ = _effects(model, checker, wrong, [after_thought(s.text) for s in write(wrong)])
    said = f"The writer's critiques help with {helped} of {len(wrong)} wrong answers on dev"
    if helped:
        notice(f"{said}.")
        return None
    return (
        f"{said}, so PPO would find nothing to reward. Raise warm_start_steps, or use a stronger "
        "writer."
    )


def _scores(checker: Verifier, attempts: Sequence[Attempt]) -> list[float]:
    found = checker.scores([(attempt.question, attempt.text) for attempt in attempts])
    return [score or 0 for score in found]


def _wrong(checker: Verifier, attempts: Sequence[Attempt]) -> list[Attempt]:
    return [
        one for one, score in zip(attempts, _scores(checker, attempts), strict=True) if score < 1
    ]


def _effects(
    model: TaskModel, checker: Verifier, attempts: Sequence[Attempt], critiques: Sequence[str]
) -> tuple[int, int]:
    """Counts the revisions that score more, and less, than they do without a critique."""
    advised, alone = (
        _scores(checker, model.revise(attempts, texts))
        for texts in (critiques, [""] * len(attempts))
    )
    both = list(zip(advised, alone, strict=True))
    return sum(one > other for one, other in both), sum(one < other for one, other in both)
