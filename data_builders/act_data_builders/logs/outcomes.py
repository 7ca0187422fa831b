"""Whether a logged episode succeeded."""

import math
from collections.abc import Mapping
from typing import Any

from act.data.sources.decoding import BrokenRecord
from act.errors import InputError
from act_data_builders.logs.draft import first_of

_FLAGS = ("success", "is_success", "won", "resolved")
_SCORES = ("reward", "final_reward", "score")
_TRUTH = {
    **dict.fromkeys(("true", "yes", "1", "1.0", "success", "succeeded"), True),
    **dict.fromkeys(("false", "no", "0", "0.0", "failure", "failed", "fail", "error"), False),
}
# Rewards that are sums of fractions miss 1 by rounding.
_ROUNDING = 1e-9


def judge(
    fields: Mapping[str, Any], min_score: float | None, where: str
) -> tuple[bool | None, float]:
    """Success, or None if the log does not say, and the score from 0 to 1."""
    if isinstance(metadata := fields.get("metadata"), dict):
        fields = {**metadata, **fields}
    flag, score = _flag(fields), _score(fields)
    if score is None:
        return flag, 1.0
    if min_score is not None:
        flag = score >= min_score - _ROUNDING
    elif flag is None and score > 1 + _ROUNDING:
        raise InputError(
            f"{where}: the score {score:g} is above 1, so act cannot tell which episodes "
            "succeeded. Give the lowest score of a success with --set min_score=N."
        )
    elif flag is None:
        flag = score >= 1 - _ROUNDING
    return flag, score if 0 <= score <= 1 else 1.0


def _flag(fields: Mapping[str, Any]) -> bool | None:
    value = first_of(fields, *_FLAGS)
    if value is None:
        # A status such as "completed" says that the run ended, and not that it went well.
        failed = _TRUTH.get(str(first_of(fields, "status", "outcome")).lower()) is False
        return False if failed else None
    if (flag := _TRUTH.get(str(value).strip().lower())) is None:
        raise BrokenRecord(f"the episode's success is {repr(value)[:40]}, not true or false")
    return flag


def _score(fields: Mapping[str, Any]) -> float | None:
    value = first_of(fields, *_SCORES)
    if value is None:
        return None
    try:
        score = float(value)
    except (TypeError, ValueError, OverflowError):
        score = math.nan
    if not math.isfinite(score):
        raise BrokenRecord(f"the episode's reward or score is {repr(value)[:40]}, not a number")
    return score
