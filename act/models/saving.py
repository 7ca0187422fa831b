"""Saves a model that a notebook has loaded, so that a run can name its base."""

from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from act.errors import InputError
from act.runtime.console import notice
from act.runtime.files import new_folder, require_unused


def saved_base(model: Any, tokenizer: Any, run: Path, resume: bool) -> Path:
    """Its weights may differ from those that its name stands for, so they are always saved."""
    folder = run.with_name(f"{run.name}.base")
    if resume and folder.is_dir():
        return folder
    if not hasattr(model, "save_pretrained"):
        raise InputError("`model` must be a transformers or peft model, or a name or folder.")
    require_unused(run)
    require_unused(folder)
    try:
        tokenizer = tokenizer or AutoTokenizer.from_pretrained(model.name_or_path)
    except (OSError, ValueError):
        raise InputError("act cannot find this model's tokenizer. Pass tokenizer= too.") from None
    with new_folder(folder) as partial:
        model.save_pretrained(partial)
        tokenizer.save_pretrained(partial)
    notice(f"Saved the model as {folder}. The run needs it there, so keep the two together.")
    return folder
