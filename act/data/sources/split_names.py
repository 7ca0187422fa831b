"""The split that a record of a log, or a question, names for itself."""

from collections.abc import Mapping
from typing import Any

from act.data.records import SPLITS, Split
from act.data.sources.fields import UnknownValue, folded, meaning

_FOLDS: dict[str, Split] = {name: name for name in SPLITS}
_FOLDS["training"] = "train"
_FOLDS |= dict.fromkeys(("val", "valid", "validation", "development", "eval", "evaluation"), "dev")
_FOLDS |= dict.fromkeys(("test", "testing", "holdout", "held_out", "heldout"), "id")


def named_split(record: Mapping[str, Any], own: Mapping[str, Split]) -> Split | None:
    """`own` is the user's table of names."""
    key = "split" if record.get("split") is not None else "fold"
    if record.get(key) is None or not folded(record[key]):
        return None
    try:
        return meaning(record[key], _FOLDS, own)
    except KeyError:
        raise UnknownValue(key, record[key], "split_values", "train, dev, id or ood") from None
