"""Takes what a model was trained on out of live episodes and answers, once they are in."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cache

from act.config.evaluation import EvalSettings
from act.data.pairs import PairSet
from act.data.provenance import Provenance, Seen
from act.data.questions.folder import QuestionSet
from act.data.questions.question import Question
from act.data.records import Episode, Split
from act.envs.checked import open_checked
from act.envs.pool import start_of
from act.evaluation.stored import Measured
from act.runtime.journal import Journal


def unseen_episodes(
    played: Sequence[Episode], provenance: Provenance, settings: EvalSettings, data: PairSet
) -> tuple[list[Episode], Seen]:
    """A task's text is known only once it has begun, so all are played first."""
    assert settings.env is not None
    where = played, settings.split, data, settings.env, settings.env_options
    if not (provenance.learnt or provenance.chosen):
        return provenance.held_out_live(*where)
    with closing(open_checked(settings.env, settings.env_options)) as env:
        tasks = {task.id: task for task in (*env.tasks("train"), *env.tasks("dev"))}
        begin = cache(lambda name: start_of(tasks[name], env.reset(tasks[name])))
        return provenance.held_out_live(*where, list(tasks), begin)


def on_unseen_questions(
    work: Callable[[Journal], Measured],
    questions: Sequence[Question],
    provenance: Provenance,
    settings: EvalSettings,
    data: QuestionSet | None,
) -> Callable[[Journal], Measured]:
    """All are asked, so that a question has one number for every model, to be paired by."""
    split: Split = settings.split if data else "id"
    source = data.folder if data else settings.questions
    held_out, seen = provenance.held_out_questions(questions, data, split, source)
    gone = {str(number) for number, kept in enumerate(held_out, start=1) if not kept}

    def filtered(journal: Journal) -> Measured:
        found = work(journal)
        outcomes = [one for one in found.outcomes if one.episode_id not in gone]
        replies = [row for row in found.replies if row["episode_id"] not in gone]
        found = replace(found, outcomes=outcomes, replies=replies)
        found.leaves_out(seen)
        return found

    return filtered
