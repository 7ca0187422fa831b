"""Decides how long a stage trains, where several layers of settings each say so."""

from collections.abc import Mapping
from typing import Any

from act.config import merge

_EXACT = ("steps", "tokens", "tokens_of")
LENGTHS = ("epochs", "rounds", *_EXACT)
"""The settings that say how long a stage trains. The first two count only without the others."""


def merge_training(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Merges layers of a stage's settings, or of a recipe, so that the last length given counts.

    With a plain `merge`, a recipe's `steps` would outlast the `epochs` that a user sets.
    """
    merged: dict[str, Any] = {}
    for layer in layers:
        merged = merge(_giving_way(merged, layer), layer)
    return merged


def _giving_way(below: Any, above: Any) -> Any:
    """Returns the table `below` without the lengths that the table `above` replaces."""
    if not (isinstance(below, Mapping) and isinstance(above, Mapping)):
        return below
    replaced = _EXACT if any(above.get(key) is not None for key in LENGTHS) else ()
    kept = {key: value for key, value in below.items() if key not in replaced}
    stages, changes = kept.get("stages"), above.get("stages")
    if isinstance(stages, Mapping) and isinstance(changes, Mapping):
        kept["stages"] = {name: _giving_way(x, changes.get(name)) for name, x in stages.items()}
    return kept
