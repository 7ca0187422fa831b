"""Reads the settings of an earlier run, and checks that a new attempt agrees with it."""

from pathlib import Path
from typing import Any

from act.config import Mark, validate
from act.config.settings import TrainSettings
from act.config.stages import SERVER_SETTINGS
from act.data.identity import model_change, model_content
from act.data.runs import Run, RunConfig, kind_of
from act.errors import InputError


def stored_settings(run: Run) -> dict[str, Any]:
    """Returns a run's settings as this release reads them. Every migration belongs here."""
    # Runs made before these two settings existed trained every part of a multimodal model, and
    # wrote tool calls in `<action>` tags, so they keep doing that.
    settings = {"text_only": False, "add_tool_template": False} | run.config.settings
    # Earlier releases accepted these settings where nothing was sampled.
    unread: tuple[str, ...] = ()
    if run.stage == "critic" and settings.get("judge") in ("direct", "pointwise"):
        unread = (*SERVER_SETTINGS, "samples_per_batch")
    elif run.stage == "imitation" and not settings.get("judge_weight"):
        unread = SERVER_SETTINGS
    return {key: value for key, value in settings.items() if key not in unread}


def resumed_settings(run: Run, kind: type[TrainSettings]) -> dict[str, Any]:
    """Returns those of a run's stored settings that its own stage, whose class is `kind`, reads."""
    return {key: value for key, value in stored_settings(run).items() if key not in kind.unread()}


def require_same_run(run: Run, config: RunConfig, settings: TrainSettings) -> None:
    """Refuses to resume `run` with another model, other data or settings that change its result."""
    fixed = {"stages", "model", "parent", "data_digest"}
    # A model or parent that has been moved may be named at its new place.
    if Path(run.config.model).is_absolute() and not Path(run.config.model).exists():
        fixed.remove("model")
    if run.parent is not None and config.parent and kind_of(run.parent) != "run":
        fixed.remove("parent")
    # A setting that is newer than the run had its default there.
    stored = validate(type(settings), resumed_settings(run, type(settings)), str(run.folder))
    before = run.config.model_dump(include=fixed) | stored.model_dump(mode="json")
    now = config.model_dump(include=fixed) | settings.model_dump(mode="json")
    for key in sorted(before.keys() - settings.marked(Mark.MAY_CHANGE)):
        if key == "data_digest" and before[key] != now[key]:
            raise InputError(
                f"Cannot resume {run.folder}: the data in {(run.folder / config.data).resolve()} "
                "is not what it began with (its data_digest differs). Restore it, or start a "
                "new run."
            )
        if before[key] != now.get(key):
            raise InputError(
                f"Cannot resume {run.folder}: its {key} was {before[key]!r} and is now "
                f"{now.get(key)!r}. Restore it, or start a new run."
            )


def models_used(
    source: str | Path, settings: TrainSettings, resumed: Run | None
) -> dict[str, dict[str, str]]:
    """Returns the hashes of each model that a run uses. On resuming, none may have changed."""
    named = {key: getattr(settings, key, None) for key in ("teacher", "task_model")}
    found = {}
    for role, name in {"model": source, **named}.items():
        before = resumed.config.inputs.get(role, {}) if resumed else {}
        if resumed and name and (fault := model_change(before, name)):
            raise InputError(
                f"Cannot resume {resumed.folder}: its {role}, {name}, has changed since it began: "
                f"{fault}. Restore it, or start a new run."
            )
        if content := before or (name and model_content(name)):
            found[role] = content
    return found


def require_same_adapter(parent: Run, settings: TrainSettings) -> None:
    """Refuses settings that would change the shape of the adapter that `parent` trained."""
    if not (settings.lora_rank and parent.config.settings.get("lora_rank")):
        return
    shape = settings.model_dump(mode="json", include=settings.marked(Mark.ADAPTER))
    for key, value in shape.items():
        if value != parent.config.settings.get(key, value):
            raise InputError(
                f"This run continues the adapter of {parent.folder}, whose {key} is "
                f"{parent.config.settings[key]!r}. Leave {key} unset, or start afresh with --model."
            )
