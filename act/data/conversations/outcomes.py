"""Whether a logged episode succeeded, and whether a record or a message is to be learnt."""

import math
from collections.abc import Mapping
from typing import Any

from act.data.conversations.draft import first_of
from act.data.sources.decoding import BrokenRecord
from act.data.sources.fields import UnknownValue, folded, meaning, truth, with_folded_keys
from act.errors import InputError

# These may as well hold a count or an answer, so they are flags only if they are true or false.
_MAYBE_FLAGS = ("solved", "passed", "correct")
FLAGS = ("success", "is_success", "issuccess", "successful", "won", "resolved", *_MAYBE_FLAGS)
SCORES = ("reward", "final_reward", "score")
STATUSES = ("status", "outcome")
_LEARN = (
    "train",
    "training",
    "trainable",
    "loss",
    "weight",
    "label",
    "loss_mask",
    "step_loss_mask",
)
MARKS = (*_LEARN, "mask", "masked")
_SUCCESSES = "success succeeded successful pass passed won win solved resolved correct true yes 1"
_FAILURES = (
    "failure failed fail error errored exception crashed timeout timed_out aborted cancelled "
    "canceled killed interrupted incomplete unsuccessful unresolved unsolved incorrect lost loss "
    "rejected truncated max_steps step_limit gave_up false no 0"
)
# These say that the run ended, and not that it went well.
_ENDINGS = "completed complete done finished ended ok submitted 200"
_OUTCOMES = {
    **dict.fromkeys([*_SUCCESSES.split(), "1.0"], "success"),
    **dict.fromkeys([*_FAILURES.split(), "0.0"], "failure"),
    **dict.fromkeys(_ENDINGS.split(), "unknown"),
}
_SUCCEEDED = {"success": True, "failure": False, "unknown": None}
# Rewards that are sums of fractions miss 1 by rounding.
_ROUNDING = 1e-9


def judge(
    fields: Mapping[str, Any], min_score: float | None, where: str, own: Mapping[str, str]
) -> tuple[bool | None, float]:
    """Success, or None if the log does not say, and the score from 0 to 1.

    `own` is the user's table of outcomes.
    """
    fields = with_metadata(fields)
    if _is_false(fields.get("label")):
        return False, 0.0
    flag, score = _outcome(fields, FLAGS, own), _score(fields)
    status = _outcome(fields, STATUSES, own) if flag is None else None
    if score is None:
        return status if flag is None else flag, 1.0
    if min_score is not None:
        flag = score >= min_score - _ROUNDING
    elif status is False:
        flag = False
    elif flag is None and score > 1 + _ROUNDING:
        raise InputError(
            f"{where}: the score {score:g} is above 1, so act cannot tell which episodes "
            "succeeded. Give the lowest score of a success with --set min_score=N."
        )
    elif flag is None:
        flag = score >= 1 - _ROUNDING
    return flag, score if 0 <= score <= 1 else 1.0


def with_metadata(fields: Mapping[str, Any]) -> Mapping[str, Any]:
    """A record's fields, over those of its `metadata` and the flags of its `info`."""
    if isinstance(metadata := fields.get("metadata"), dict):
        fields = {**with_folded_keys(metadata), **fields}
    if isinstance(info := fields.get("info"), dict):
        fields = {**{k: v for k, v in with_folded_keys(info).items() if k in FLAGS}, **fields}
    return fields


def is_to_be_learnt(fields: Mapping[str, Any]) -> bool:
    """False for a record, message or step that says "do not learn this" in any usual spelling."""
    if fields.keys().isdisjoint(MARKS):
        return True
    if (mask := fields.get("mask")) is not None and folded(mask) in ("0", "1", "0.0", "1.0"):
        raise BrokenRecord(
            f"'mask' is {mask!r}, which some tools use to hide a turn and others to learn it. "
            "Write true to hide it, or rename it to 'loss_mask' if 1 means learn"
        )
    hidden = truth(mask) or truth(fields.get("masked"))
    return not (hidden or any(_is_false(fields.get(key)) for key in _LEARN))


def _is_false(value: Any) -> bool:
    return truth(value) is False or folded(value) in ("bad", "undesirable", "rejected")


def _outcome(
    fields: Mapping[str, Any], keys: tuple[str, ...], own: Mapping[str, str]
) -> bool | None:
    """If several of the fields are there, a failure in any of them counts."""
    found = set()
    for key in keys:
        if (value := fields.get(key)) is None or not folded(value):
            continue
        if key in _MAYBE_FLAGS and folded(value) not in ("true", "false"):
            continue
        try:
            found.add(_SUCCEEDED[meaning(value, _OUTCOMES, own)])
        except KeyError:
            meanings = "success, failure or unknown"
            raise UnknownValue(key, value, "outcome_values", meanings) from None
    return False if False in found else True if True in found else None


def _score(fields: Mapping[str, Any]) -> float | None:
    value = first_of(fields, *SCORES)
    if value is None:
        return None
    try:
        score = float(value)
    except (TypeError, ValueError, OverflowError):
        score = math.nan
    if not math.isfinite(score):
        raise BrokenRecord(f"the episode's reward or score is {repr(value)[:40]}, not a number")
    return score
