"""CSV and TSV files, as spreadsheets save them."""

import csv
import re
from collections.abc import Container, Iterator

from act.data.sources.fields import folded

_COMMA_NUMBER = re.compile(r"-?[\d.]+,\d+")
_DECLARED = re.compile(r'"?sep=(.)"?\s*', re.I)
_SEPARATORS = ",;\t"
_MOST_TITLE_LINES = 30


def read_rows(
    lines: list[str], headings: Container[str]
) -> tuple[int, list[tuple[int, dict[str, str]]]]:
    """How many lines of title were passed over, and each row after the header, with its line.

    The header is the first line with one of `headings`, and it shows the separator: a spreadsheet's
    "CSV" has semicolons in much of Europe.
    """
    declared = _DECLARED.fullmatch(lines[0]) if lines else None
    lines = ["", *lines[1:]] if declared else lines
    start, separator = _header(lines, headings, declared[1] if declared else _SEPARATORS)
    titles = sum(bool(line.strip(f" \r\n{_SEPARATORS}")) for line in lines[:start])
    (_, head), *rows = list(_cells(lines, start, separator)) or [(0, [])]
    names = [folded(name) for name in head if name.strip()]
    if len(set(names)) < len(names):
        raise ValueError("two of its columns have the same name")
    for line, row in rows:
        if any(map(str.strip, row[len(head) :])):
            raise ValueError(f"line {line} has more cells than there are columns. Quote its text")
        if separator == ";" and (number := next(filter(_COMMA_NUMBER.fullmatch, row), None)):
            raise ValueError(
                f"in line {line}, {number} may have a decimal comma. Write it with a point or none"
            )
    return titles, [(line, dict(zip(head, row, strict=False))) for line, row in rows]


def _header(lines: list[str], headings: Container[str], separators: str) -> tuple[int, str]:
    for index, line in enumerate(lines[:_MOST_TITLE_LINES]):
        separator = max(separators, key=line.count)
        cells = [folded(cell.strip('" \r\n')) for cell in line.split(separator)]
        if sum(map(bool, cells)) > 1 and any(cell in headings for cell in cells):
            return index, separator
    return 0, max(separators, key=next(filter(str.strip, lines), "").count)


def _cells(lines: list[str], start: int, separator: str) -> Iterator[tuple[int, list[str]]]:
    read = csv.reader(lines[start:], delimiter=separator, skipinitialspace=True, strict=True)
    line = start + 1
    try:
        for row in read:
            if any(map(str.strip, row)):
                yield line, row
            line = start + read.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            raise ValueError(f"line {line} has a cell that is too long. Use JSON Lines") from None
        raise ValueError(
            f"in line {line}, a cell begins with a quotation mark and does not end with one. Put "
            'the whole cell in quotes, and double those inside it, as in """Hi"" means?"'
        ) from None
