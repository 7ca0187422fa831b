"""ReAct transcripts: `> action` lines, or `Action:` and `Observation:` labels."""

import re
from collections.abc import Iterator
from typing import Any

from act_data_builders.logs import wording
from act_data_builders.logs.chats import add_steps
from act_data_builders.logs.draft import Draft
from act_data_builders.logs.messages import Turn

_PROMPT = re.compile(r"^> ?(?=\S)(.*)$", re.M)
_LABEL = re.compile(r"^(Thought|Action|Observation)(?: \d+)?:", re.M)
_RULE = re.compile(r"-{5,}|={5,}")
_RESET = re.compile(r"Action: reset")
_SCORE = re.compile(r"^Observation: Your score \(min 0\.0, max 1\.0\): (\d+(?:\.\d+)?)", re.M)
# WebShop's runner prints an episode's number before it, and running averages after it.
_FIGURES = re.compile(r"[\d. ]*")


def is_transcript(value: Any) -> bool:
    return isinstance(value, str) and (_has_labels(value) or bool(_PROMPT.search(value)))


def _has_labels(text: str) -> bool:
    return any(label[1] == "Action" for label in _LABEL.finditer(text))


def split_transcripts(text: str) -> Iterator[tuple[int, str]]:
    """Each episode of a text file with its first line. A rule or a reset divides them."""
    lines = text.replace("\r\n", "\n").split("\n")
    # Where resets mark the episodes, a rule may be part of a page.
    divider = _RESET if any(_RESET.fullmatch(line.strip()) for line in lines) else _RULE
    starts = [index for index, line in enumerate(lines) if divider.fullmatch(line.strip())]
    for start, end in zip([0, *starts], [*starts, len(lines)], strict=True):
        filled = [
            index
            for index in range(start, end)
            if not (_RULE.fullmatch(lines[index].strip()) or _FIGURES.fullmatch(lines[index]))
        ]
        if filled:
            yield filled[0] + 1, "\n".join(lines[filled[0] : filled[-1] + 1])


def read_transcript(text: str) -> Draft:
    draft = Draft("ReAct transcripts", [])
    text = text.replace("\r\n", "\n")
    if (parts := wording.split_examples(text, draft.left_out)) and parts[1]:
        draft.system, text = wording.instructions_of(parts[0], draft.left_out), parts[1]
    if reset := _RESET.match(text):
        # A run that ends without WebShop's score bought nothing.
        scores = _SCORE.findall(text)
        is_shop = "webshop" in text[:100].lower()
        draft.outcome = {"score": scores[-1] if scores else 0} if scores or is_shop else None
        text = text[reset.end() :]
    add_steps(draft, _labelled(text) if _has_labels(text) else _prompted(text), labelled=True)
    return draft


def _prompted(text: str) -> list[Turn]:
    pieces = _PROMPT.split(text)
    return [Turn("assistant" if i % 2 else "user", piece.strip()) for i, piece in enumerate(pieces)]


def _labelled(text: str) -> list[Turn]:
    opening, *pieces = _LABEL.split(text)
    turns, previous = [Turn("user", opening.strip())], ""
    for label, body in zip(pieces[::2], pieces[1::2], strict=True):
        if label == "Observation":
            turns.append(Turn("user", body.strip()))
        elif label == "Action" and previous == "Thought":
            turns[-1].text += f"Action:{body}"
        else:
            turns.append(Turn("assistant", f"{label}:{body}"))
        previous = label
    return turns
