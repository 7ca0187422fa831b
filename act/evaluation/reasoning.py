"""General reasoning: what training on an agent's task gained or lost elsewhere."""

import re
from collections import Counter
from collections.abc import Sequence
from functools import partial
from string import ascii_uppercase
from typing import Any

from math_verify import LatexExtractionConfig, parse, verify
from math_verify.errors import TimeoutException

from act.console import notice
from act.evaluation.offline import in_batches
from act.evaluation.questions import Question, last_boxed
from act.evaluation.summary import Outcome
from act.journal import Journal
from act.sampling.protocol import Reply, Sampling
from act.speakers import LocalSpeaker, Speaker

_REQUEST = "Reason step by step, then put {} in \\boxed{{}}."
_LETTER = re.compile(r"(?:\\\w+\{)?\(?([A-Za-z])(?:[).:].*)?\}?", re.S)


def question_outcomes(
    speaker: Speaker, questions: Sequence[Question], max_reply_tokens: int, journal: Journal
) -> tuple[list[Outcome], list[dict[str, Any]]]:
    """Each question's `accuracy` under greedy decoding, and the replies."""
    speaker.reserve(max_reply_tokens)
    texts = list(map(_asked, questions))
    if isinstance(speaker, LocalSpeaker):
        # One that is too long is refused before any is answered.
        for text in texts:
            speaker.prompter.alone(text)
    answer_all = partial(speaker.answer, sampling=Sampling(max_reply_tokens, temperature=0))
    replies = in_batches("Answering questions", texts, answer_all, journal, str, Reply)
    outcomes, shown, lost = [], [], Counter[str]()
    for number, (question, reply) in enumerate(zip(questions, replies, strict=True), start=1):
        answer = final_answer(reply.text)
        right = None if answer is None else is_right(answer, question)
        if answer is None:
            lost["hit max_reply_tokens" if reply.truncated else "boxed no answer"] += 1
        elif right is None:
            lost["could not be checked"] += 1
        outcomes.append(Outcome("accuracy", str(number), question.subject, float(bool(right))))
        asked = {"episode_id": str(number), "question": question.text, "answer": question.answer}
        shown.append(asked | {"replies": [reply.text], "value": outcomes[-1].value})
    if lost:
        reasons = ", ".join(f"{count} {reason}" for reason, count in lost.items())
        notice(f"Of {len(replies)} replies, {reasons}: counted wrong.")
    return outcomes, shown


def final_answer(reply: str) -> str | None:
    """A box inside a thought is no answer."""
    said = reply.rpartition("</think>")[2]
    return None if "<think>" in said else last_boxed(said)


def is_right(answer: str, question: Question) -> bool | None:
    """None if the comparison failed or ran out of time."""
    if question.choices:
        letter = _LETTER.fullmatch(answer)
        return letter is not None and letter[1].upper() == question.answer
    # LaTeX alone, which a grammar parses. math-verify's plain-text reader goes through `eval`.
    config = [LatexExtractionConfig()]
    try:
        both = [
            parse(f"\\boxed{{{text}}}", config, raise_on_error=True)
            for text in (question.answer, answer)
        ]
        return bool(verify(*both, raise_on_error=True))
    except (Exception, TimeoutException):
        return None


def _asked(question: Question) -> str:
    listed = "\n".join(map("{}. {}".format, ascii_uppercase, question.choices))
    request = _REQUEST.format("the right letter" if listed else "the final answer")
    return "\n\n".join(filter(None, (question.text, listed, request)))
