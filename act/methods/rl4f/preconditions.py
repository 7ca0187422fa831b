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
    both = _revised(model, checker, wrong, critiques, [""] * len(wrong))
    helped, harmed = (
        sum(one > alone for one, alone in both),
        sum(one < alone for one, alone in both),
    )
    said = (
        f"Correct critiques help the task model with {helped} of {len(wrong)} wrong answers on dev"
    )
    if helped > harmed:
        notice(f"{said}, and harm it with {harmed}.")
        return None
    return (
        f"{said}, and harm it with {harmed}, so it does not follow them. In a new run, choose a "
        "stronger task_model, raise shots or max_answer_tokens, or write plainer critiques."
    )


def misses_errors(
    model: TaskModel,
    checker: Verifier,
    questions: Sequence[Question],
    write: Callable[[Sequence[Attempt]], list[Sample]],
) -> str | None:
    """Checks that the writer sometimes samples a critique that helps with a wrong answer.

    It must do better than no critique, and than the writer's critique of another answer. So a
    writer that always says the same thing fails.
    """
    wrong = _wrong(checker, model.first(questions))
    if not wrong:
        return (
            f"The task model answers all of {len(questions)} dev questions rightly, so there is "
            "nothing to critique. Use harder questions, or raise precondition_items."
        )
    own, none = [after_thought(sample.text) for sample in write(wrong)], [""] * len(wrong)
    others = [*own[1:], own[0]] if len(own) > 1 else none
    scores = _revised(model, checker, wrong, own, none, others)
    helped = sum(one > max(controls) for one, *controls in scores)
    said = f"The writer's critiques help with {helped} of {len(wrong)} wrong answers on dev"
    if helped:
        notice(f"{said}.")
        return None
    return (
        f"{said}, so PPO would find nothing to reward. In a new run, raise warm_start_steps, or "
        "use a stronger writer."
    )


def _scores(checker: Verifier, attempts: Sequence[Attempt]) -> list[float | None]:
    return checker.scores([(attempt.question, attempt.text) for attempt in attempts])


def _wrong(checker: Verifier, attempts: Sequence[Attempt]) -> list[Attempt]:
    scored = zip(attempts, _scores(checker, attempts), strict=True)
    return [attempt for attempt, score in scored if score is not None and score < 1]


def _revised(
    model: TaskModel, checker: Verifier, attempts: Sequence[Attempt], *critiques: Sequence[str]
) -> list[list[float]]:
    """Returns each attempt's scores after revising it with each list's critique. An attempt on
    which the checker fails is left out."""
    rows = zip(*(_scores(checker, model.revise(attempts, some)) for some in critiques), strict=True)
    return [list(row) for row in rows if None not in row]
