"""CSV and TSV files, as spreadsheets save them."""

import csv
import re

_COMMA_NUMBER = re.compile(r"-?[\d.]+,\d+")


def read_rows(lines: list[str]) -> list[dict[str, str]]:
    """The header shows the separator: a spreadsheet's "CSV" has semicolons in much of Europe."""
    separator = max(",;\t", key=next(filter(str.strip, lines), "").count)
    read = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    head, *rows = [row for row in read if any(map(str.strip, row))] or [[]]
    names = [name.strip().lower() for name in head if name.strip()]
    if len(set(names)) < len(names):
        raise ValueError("two of its columns have the same name")
    for row in rows:
        if any(row[len(head) :]):
            raise ValueError(f"the row {row[0][:60]!r} has more cells than there are columns")
        if separator == ";" and (number := next(filter(_COMMA_NUMBER.fullmatch, row), None)):
            raise ValueError(f"{number} may have a decimal comma, so write it with a point or none")
    return [dict(zip(head, row, strict=False)) for row in rows]
