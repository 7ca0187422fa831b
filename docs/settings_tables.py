"""A MkDocs hook that writes the tables of the settings reference from the settings' classes."""

import json
from collections.abc import Iterator
from typing import Any

from act.config import Mark
from act.methods import STAGES
from act_cli.settings import COMMANDS, default_settings, settings_of

_PLACE = "<!-- tables -->"
_NOTES = {
    Mark.INHERITED: "It is inherited.",
    Mark.EVALUATED_AS_TRAINED: "An evaluation takes it from the run.",
    Mark.FROM_CRITIC: "A reranking agent takes it from its critic's run.",
    Mark.MAY_CHANGE: "It may change on resuming.",
}


def on_page_markdown(markdown: str, **_: Any) -> str:
    return markdown.replace(_PLACE, "\n".join(_tables())) if _PLACE in markdown else markdown


def _tables() -> Iterator[str]:
    rows = {name: list(_rows(name)) for name in (*STAGES, *COMMANDS)}
    first, *others = (rows[stage] for stage in STAGES)
    shared = [row for row in first if all(row in other for other in others)]
    for name, listed in {"Every stage": shared, **rows}.items():
        yield f"\n## {name}\n"
        if name in COMMANDS:
            yield "| Setting | Default | Meaning |\n|---|---|---|"
            yield from (f"| {key} | {large} | {text} |" for key, large, _, text in listed)
            continue
        yield "| Setting | Default | Under 1B parameters | Meaning |\n|---|---|---|---|"
        own = (row for row in listed if name not in STAGES or row not in shared)
        yield from (f"| {' | '.join(row)} |" for row in own)


def _rows(name: str) -> Iterator[tuple[str, str, str, str]]:
    kind = settings_of(name)
    for key, (large, small) in default_settings(name).items():
        if not kind.describe(key):
            raise ValueError(f"The setting {key} of {name} has no docstring.")
        notes = [note for mark, note in _NOTES.items() if key in kind.marked(mark)]
        meaning = " ".join([kind.describe(key), *notes])
        yield f"`{key}`", _shown(large), _shown(small) if small != large else "", meaning


def _shown(value: Any) -> str:
    if isinstance(value, bool | int | float | str | list | tuple):
        return f"`{json.dumps(value)}`"
    return "required" if value is ... else "unset"
