"""The report as Markdown, and its figures as CSV."""

import csv
import io
import json
import re
from collections.abc import Iterable
from typing import Any

from act.evaluation.summary import FLAGS
from act.reporting import tables
from act.reporting.findings import METRIC_NAMES, Findings

_COLUMNS = (
    *("arm", "versus", "env", "split", "task", "origin", "metric"),
    *("value", "low", "high", "n", "seeds", "p_value", "verdict", "decoding"),
    *(
        "tasks",
        "tasks_needed",
        "env_options",
        "seen",
        *FLAGS,
        "decoded_freely",
        "unpaired",
        "caveats",
    ),
)
# Markup, and the marks by which renderers find links, mentions and emoji in bare text.
_MARKUP = re.compile(r"[\\`*_\[\]<>|~#&!$@:]|(?<=www)\.")
_FORMULA = re.compile(r"\s*[=+\-@＝＋－＠]")


def as_csv(findings: Findings) -> str:
    """A row for each result, then one for each difference, which has a `versus`."""
    text = io.StringIO()
    # The byte-order mark is how Excel recognises UTF-8.
    text.write("\ufeff")
    writer = csv.writer(text, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(_COLUMNS)
    for row in [*findings.rows, *findings.differences]:
        writer.writerow([_cell(row.get(column)) for column in _COLUMNS])
    return text.getvalue()


def as_markdown(findings: Findings) -> str:
    blocks = [
        f"# act report: {_text(findings.title)}",
        *(f"Note: {_text(n)}" for n in findings.notes),
    ]
    if verdicts := findings.verdicts():
        blocks += [f"## Verdict: {METRIC_NAMES[str(findings.deciding)].lower()}"]
        blocks += ["\n".join(f"- {_text(sentence)}" for _, sentence in verdicts)]
    blocks.append("Figures are percentages, with 95% intervals over tasks in brackets.")
    sections = {
        "Results": tables.by_split,
        "Remarks": tables.remarked,
        "Paired differences": tables.paired,
        "Cost": tables.cost,
        "Tokens per step": tables.tokens_per_step,
        "Results by task": tables.by_task,
    }
    for heading, make in sections.items():
        for index, table in enumerate(make(findings)):
            blocks += [f"## {heading}"] * (index == 0) + [f"### {_text(table.title)}"]
            rule = "|---" * len(table.columns) + "|"
            blocks.append("\n".join([_line(table.columns), rule, *map(_line, table.lines)]))
    return "\n\n".join(blocks) + "\n"


def _cell(value: Any) -> Any:
    if isinstance(value, dict | list):
        return json.dumps(value)
    return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) else value


def _text(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", " ".join(text.split()))


def _line(cells: Iterable[str]) -> str:
    return f"| {' | '.join(map(_text, cells))} |"
