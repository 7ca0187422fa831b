"""Reads files of questions: GSM8K, MATH, multiple choice, or any table with named columns."""

import json
import random
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from string import ascii_uppercase
from typing import Any

from act.config import Settings
from act.data.questions.question import Question, last_boxed
from act.data.sources.decoding import BrokenRecord, parse_json
from act.data.sources.reader import HUB_NAME, Reader, read_data_set
from act.errors import InputError

_FILE = re.compile(r"\.(jsonl|json|csv|tsv|parquet)(\.gz)?$", re.I)
_WRONG_ANSWER = re.compile(r"incorrect answer \d+")


class Columns(Settings):
    """What a file calls each field, in any case. Left out, a field goes by its usual names."""

    question: str | None = None
    answer: str | None = None
    choices: str | None = None
    subject: str | None = None
    solution: str | None = None
    attempt: str | None = None
    critique: str | None = None


def label_of(source: str) -> str:
    return _FILE.sub("", Path(source).name) if _FILE.search(source) else source


def read_questions(
    source: str, columns: Columns | None = None, maths: bool = True, hub_split: str = "test"
) -> list[Question]:
    """`source` is a file, or a Hub data set as `owner/name[:config[:split]]`.

    With `maths`, an answer may come after `####`, or in a box in the solution.
    """
    named = (columns or Columns()).model_dump(exclude_none=True)
    questions = []
    for number, row in enumerate(_rows(source, hub_split), start=1):
        if not isinstance(row, Mapping):
            raise InputError(f"{source}, question {number}: it is no JSON object. Correct it.")
        given = {str(key).strip().lower(): value for key, value in row.items()}
        try:
            given |= {field: given[name.strip().lower()] for field, name in named.items()}
        except KeyError as error:
            raise InputError(
                f"{source} has no column {error}. Name one of: {', '.join(map(str, row))}."
            ) from None
        if "answer" in named:
            given.pop("correct answer", None)
        try:
            questions.append(_question({k: v for k, v in given.items() if _filled(v)}, maths))
        except (ValueError, RecursionError) as error:
            raise InputError(
                f"{source}, question {number}: {error}. Correct it. Its columns are "
                f"{', '.join(map(repr, row))}."
            ) from None
    if not questions:
        raise InputError(f"{source} holds no questions. Name another file.")
    return questions


def _rows(source: str, hub_split: str) -> Iterator[Any]:
    """Answers stay as typed: "007" and 2.50 are no numbers, and "None" is not missing."""
    reader = Reader(as_typed=True)
    if _FILE.search(source):
        items = reader.read(source)
    elif HUB_NAME.fullmatch(source) and not Path(source).exists():
        items = read_data_set(source, hub_split)
    else:
        raise InputError(
            f"Cannot read questions from {source}. Name a .jsonl, .json, .csv, .tsv or .parquet "
            "file, or a Hub data set as owner/name:config:split."
        )
    for item in items:
        if isinstance(item.value, BrokenRecord):
            raise InputError(f"{item.where}: {item.value}. Correct it.")
        whole = item.whole_file or source.lower().removesuffix(".gz").endswith(".json")
        yield from item.value if whole and isinstance(item.value, list) else [item.value]


def _filled(value: Any) -> bool:
    return value is not None and value == value and str(value).strip() != ""


def _text(fields: Mapping[str, Any], *names: str) -> str:
    name = next((name for name in names if name in fields), None)
    if name and isinstance(fields[name], list | dict):
        raise ValueError(f"its {name!r} must be text, not a list or an object")
    return str(fields[name]) if name else ""


def _question(fields: Mapping[str, Any], maths: bool) -> Question:
    text, solution = _text(fields, "question", "problem").strip(), _text(fields, "solution")
    if not text:
        raise ValueError("it has no 'question' or 'problem'")
    made = partial(
        Question,
        text,
        subject=str(fields.get("subject") or fields.get("category") or ""),
        solution=solution,
        attempt=_text(fields, "attempt"),
        critique=_text(fields, "critique"),
    )
    if "correct answer" in fields:
        right = str(fields["correct answer"]).strip()
        wrong = [str(fields[key]).strip() for key in sorted(fields) if _WRONG_ANSWER.fullmatch(key)]
        if not 0 < len(wrong) < len(ascii_uppercase):
            raise ValueError("it needs from 1 to 25 of 'Incorrect Answer 1' and so on")
        # Seeded by the question, so that every model sees one order.
        at = random.Random(text).randrange(len(wrong) + 1)
        return made(ascii_uppercase[at], (*wrong[:at], right, *wrong[at:]))
    if (listed := fields.get("choices", fields.get("options"))) is not None:
        # A spreadsheet's cell holds the list as text.
        with suppress(json.JSONDecodeError, BrokenRecord):
            listed = parse_json(listed, as_typed=True) if isinstance(listed, str) else listed
        if not isinstance(listed, list):
            raise ValueError("""its 'choices' must be a list, such as ["red", "blue"]""")
        choices = tuple(map(str, listed))
        return made(_letter(fields.get("answer"), choices), choices)
    answer = _text(fields, "answer").strip() or (last_boxed(solution) if maths else None)
    if not answer:
        raise ValueError("it has no 'answer'" + maths * ", and no 'solution' with a boxed one")
    working, marked, number = answer.rpartition("####")
    if maths and marked:
        return made(number.strip().replace(",", ""), solution=solution or working.strip())
    return made(answer)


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
