"""Reads the settings and progress that earlier releases stored. Every migration belongs here."""

from collections.abc import Mapping
from typing import Any

_RENAMED = {"nlac": {"dev_every": "eval_every", "dev_episodes": "eval_episodes"}}
_DELETED = {"critic": {"shaping_gamma"}, "action-rl": {"shaping_gamma", "teacher"}}
_DELETED_EVERYWHERE = {"torch_compile"}
_ADDED = {stage: {"precondition_items": 0} for stage in ("lac", "nlac", "rl4f")}

UNSTORED = {"text_only": False, "add_tool_template": False}
"""The values to assume for stored runs that lack these settings. Such runs trained every part of a
multimodal model, and wrote tool calls in `<action>` tags."""


def migrated(stage: str, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a stage's stored settings under today's names, without those that were deleted."""
    deleted = _DELETED_EVERYWHERE | _DELETED.get(stage, set())
    if not used_critiques(stage, settings) and stage in ("critic", "action-rl"):
        deleted |= {"critique"}
    renamed = _RENAMED.get(stage, {})
    kept = {renamed.get(key, key): value for key, value in settings.items() if key not in deleted}
    return _ADDED.get(stage, {}) | kept


def used_critiques(stage: str, settings: Mapping[str, Any]) -> bool:
    """Whether a stored run used the `critique` setting, which its stage no longer supports."""
    return stage in ("critic", "action-rl") and settings.get("critique", "none") != "none"


def best_on_dev(checkpoint: Mapping[str, Any]) -> tuple[int, float] | None:
    """Returns the step with the best `dev` score that a checkpoint records, and that score.

    Older checkpoints of the `nlac` stage hold them under "stage", in reverse order.
    """
    best = checkpoint["best"] if "best" in checkpoint else checkpoint["stage"].get("best", ())[::-1]
    return (best[0], best[1]) if best else None
