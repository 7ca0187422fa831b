"""Reads files of general reasoning questions: GSM8K, MATH and multiple choice."""

import random
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from string import ascii_uppercase
from typing import Any

import pandas as pd

from act.errors import InputError

_HUB_NAME = re.compile(r"([\w.-]+/[\w.-]+)(?::([\w.-]*))?(?::([\w.-]+))?")
_FILE = re.compile(r"\.(jsonl|json|csv|tsv|parquet)(\.gz)?$", re.I)
_WRONG_ANSWER = re.compile(r"incorrect answer \d+")


@dataclass(frozen=True, slots=True)
class Question:
    """With `choices`, `answer` is a letter. Without, it is LaTeX."""

    text: str
    answer: str
    choices: tuple[str, ...] = ()
    subject: str = ""


def label_of(source: str) -> str:
    return _FILE.sub("", Path(source).name) if _FILE.search(source) else source


def read_questions(source: str) -> list[Question]:
    """`source` is a file, or a Hub data set as `owner/name[:config[:split]]`."""
    questions = []
    for number, row in enumerate(_rows(source), start=1):
        fields = {str(key).strip().lower(): value for key, value in row.items() if _filled(value)}
        try:
            questions.append(_question(fields))
        except ValueError as error:
            raise InputError(f"{source}, question {number}: {error}. Correct it.") from None
    if not questions:
        raise InputError(f"{source} holds no questions. Name another file.")
    return questions


def last_boxed(text: str) -> str | None:
    r"""What the last `\boxed{...}` holds, if it is closed."""
    _, found, rest = text.rpartition("\\boxed")
    depth = 0
    if found and rest.lstrip().startswith("{"):
        for brace in re.finditer(r"\\.|[{}]", rest):
            depth += {"{": 1, "}": -1}.get(brace[0], 0)
            if not depth:
                return rest[: brace.start()].lstrip()[1:].strip()
    return None


def _rows(source: str) -> Iterable[Mapping[Any, Any]]:
    kind, hub = _FILE.search(source), _HUB_NAME.fullmatch(source)
    if not kind and (not hub or Path(source).exists()):
        raise InputError(
            f"Cannot read questions from {source}. Name a .jsonl, .json, .csv, .tsv or .parquet "
            "file, or a Hub data set as owner/name:config:split."
        )
    try:
        if kind:
            return _table(Path(source).expanduser(), kind[1].lower()).to_dict("records")
        import datasets

        assert hub is not None
        return list(datasets.load_dataset(hub[1], hub[2] or None, split=hub[3] or "test"))
    # The file, network and Arrow layers beneath these share no base for their errors.
    except Exception as error:
        raise InputError(f"Cannot read {source}: {error}. Check it.") from error


def _table(path: Path, kind: str) -> pd.DataFrame:
    # Without this, pandas would take a missing path for JSON text.
    path.stat()
    if kind == "parquet":
        return pd.read_parquet(path)
    # Answers stay as typed: "007" is no number, and "None" is not missing.
    options: dict[str, Any] = {"encoding": "utf-8-sig"}
    if kind in ("csv", "tsv"):
        separator = "\t" if kind == "tsv" else ","
        return pd.read_csv(path, sep=separator, dtype=str, keep_default_na=False, **options)
    return pd.read_json(path, lines=kind == "jsonl", dtype=False, **options)


def _filled(value: Any) -> bool:
    return not pd.api.types.is_scalar(value) or (pd.notna(value) and str(value).strip() != "")


def _question(fields: Mapping[str, Any]) -> Question:
    text = str(fields.get("question", fields.get("problem", ""))).strip()
    if not text:
        raise ValueError("it has no 'question' or 'problem'")
    subject = str(fields.get("subject") or fields.get("category") or "")
    if "correct answer" in fields:
        right = str(fields["correct answer"]).strip()
        wrong = [str(fields[key]).strip() for key in sorted(fields) if _WRONG_ANSWER.fullmatch(key)]
        if not 0 < len(wrong) < len(ascii_uppercase):
            raise ValueError("it needs from 1 to 25 of 'Incorrect Answer 1' and so on")
        # Seeded by the question, so that every model sees one order.
        at = random.Random(text).randrange(len(wrong) + 1)
        return Question(text, ascii_uppercase[at], (*wrong[:at], right, *wrong[at:]), subject)
    given = fields.get("answer")
    if (listed := fields.get("choices", fields.get("options"))) is not None:
        if isinstance(listed, str | dict) or not pd.api.types.is_list_like(listed):
            raise ValueError("its 'choices' must be a list")
        choices = tuple(map(str, listed))
        return Question(text, _letter(given, choices), choices, subject)
    answer = last_boxed(str(fields.get("solution", ""))) if given is None else str(given)
    if not answer:
        raise ValueError("it has no 'answer', and no 'solution' with a boxed one")
    _, marked, number = answer.rpartition("####")
    return Question(text, number.strip().replace(",", "") if marked else answer, (), subject)


def _letter(answer: Any, choices: tuple[str, ...]) -> str:
    letters = ascii_uppercase[: len(choices)]
    if len(letters) < len(choices):
        raise ValueError("it has more than 26 choices")
    if isinstance(answer, str):
        meant = {letter for letter in letters if letter == answer.strip().upper()}
        meant = meant or {letters[i] for i, choice in enumerate(choices) if choice == answer}
        if len(meant) == 1:
            return meant.pop()
    elif isinstance(answer, int | float) and answer in range(len(choices)):
        return letters[int(answer)]
    raise ValueError(
        f"its 'answer' is {answer!r}, and must name one choice by letter, text or index from 0"
    )
