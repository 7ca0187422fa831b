"""Ways to score a reply from 0 to 1. Each imports its library only when it is chosen."""

import logging
import re
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from statistics import fmean
from types import SimpleNamespace

from act.config import import_named
from act.data.chats import after_thought
from act.data.questions.question import Question, final_answer
from act.errors import not_installed

Check = Callable[[Question, str], float]

_LETTER = re.compile(r"(?:\\\w+\{)?\(?([A-Za-z])(?:[).:].*)?\}?", re.S)


def words(text: str) -> list[str]:
    """In lower case, without punctuation."""
    return re.findall(r"\w+", text.casefold())


def _choice(question: Question, reply: str) -> float:
    letter = _LETTER.fullmatch(final_answer(reply) or "")
    return letter is not None and letter[1].upper() == question.answer


def _math() -> Check:
    from math_verify import LatexExtractionConfig, parse, verify

    # The deadline is `Verifier`'s. math-verify warns when its own is off.
    logging.getLogger("math_verify").setLevel(logging.ERROR)
    # LaTeX alone, which a grammar parses. math-verify's plain-text reader goes through `eval`.
    config = [LatexExtractionConfig()]

    def check(question: Question, reply: str) -> float:
        if question.choices:
            return _choice(question, reply)
        if not (answer := final_answer(reply)):
            return 0
        both = [
            parse(f"\\boxed{{{text}}}", config, parsing_timeout=None, raise_on_error=True)
            for text in (question.answer, answer)
        ]
        try:
            return bool(verify(*both, timeout_seconds=None, raise_on_error=True))
        except KeyError:
            # Where two sides differ, math-verify tries the inverse relation, and has none for ≠.
            return False

    return check


def _exact(question: Question, reply: str) -> float:
    return after_thought(reply).casefold().split() == question.answer.casefold().split()


def _edit() -> Check:
    from rapidfuzz.distance import Levenshtein

    return lambda question, reply: Levenshtein.normalized_similarity(
        " ".join(words(after_thought(reply))), " ".join(words(question.answer))
    )


def _rouge() -> Check:
    if find_spec("rouge_score") is None:
        raise not_installed("The rouge checker", "rouge")
    from rouge_score.rouge_scorer import RougeScorer

    # The library's own tokenizer drops every letter outside a to z.
    scorer = RougeScorer(["rouge1", "rouge2", "rougeL"], tokenizer=SimpleNamespace(tokenize=words))
    return lambda question, reply: fmean(
        score.fmeasure for score in scorer.score(question.answer, after_thought(reply)).values()
    )


BUILT_IN: dict[str, Callable[[], Check]] = {
    "math": _math,
    "choice": lambda: _choice,
    "exact": lambda: _exact,
    "rouge": _rouge,
    "edit": _edit,
}


@cache
def load_check(name: str) -> Check:
    if name in BUILT_IN:
        return BUILT_IN[name]()
    function = import_named(name, "checker", BUILT_IN, "function")
    return lambda question, reply: function(
        question=question.text, reference=question.answer, reply=after_thought(reply)
    )
