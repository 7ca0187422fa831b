"""Checkpoints: safetensors and JSON only, so that reading one runs no code."""

import shutil
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from act.errors import InputError
from act.files import new_folder, read_versioned, write_json
from act.training.learner import Learner
from act.training.stage import Stage

FORMAT_VERSION = 1
_KEPT = 2


def saved(folder: Path) -> list[Path]:
    """Oldest first."""
    return sorted(folder.glob("step_*"), key=lambda path: (len(path.name), path.name))


def save(folder: Path, step: int, stage: Stage, learners: Mapping[str, Learner]) -> None:
    """Stores the state after `step` steps, then removes all but the newest checkpoints."""
    with new_folder(folder / f"step_{step:06d}") as partial:
        for role, learner in learners.items():
            tensors = {}
            for name, weight in _named(learner).items():
                for part, value in {"weight": weight, **learner.optimiser.state[weight]}.items():
                    tensors[f"{name}/{part}"] = value.detach().contiguous()
            save_file(tensors, partial / f"{role}.safetensors")
        state = {"format_version": FORMAT_VERSION, "step": step, "stage": stage.state_dict()}
        write_json(partial / "state.json", state)
    for old in saved(folder)[:-_KEPT]:
        shutil.rmtree(old)


@torch.no_grad()
def restore(checkpoint: Path, stage: Stage, learners: Mapping[str, Learner]) -> int:
    """Returns the number of steps done."""
    remedy = f"Delete {checkpoint} to resume from the checkpoint before it."
    state = read_versioned(checkpoint / "state.json", FORMAT_VERSION, remedy)
    for role, learner in learners.items():
        path = checkpoint / f"{role}.safetensors"
        parts: dict[str, dict[str, Any]] = defaultdict(dict)
        named = _named(learner)
        try:
            for key, tensor in load_file(path).items():
                name, _, part = key.rpartition("/")
                parts[name][part] = tensor
            for name, weight in named.items():
                weight.copy_(parts[name].pop("weight"))
        except (OSError, SafetensorError, KeyError) as error:
            raise InputError(f"{path} is damaged: {error}. {remedy}") from error
        moments = {index: parts[name] for index, name in enumerate(named)}
        learner.optimiser.load_state_dict(learner.optimiser.state_dict() | {"state": moments})
        learner.model.version += 1
    stage.load_state_dict(state["stage"])
    return int(state["step"])


def _named(learner: Learner) -> dict[str, torch.nn.Parameter]:
    return {name: w for name, w in learner.model.module.named_parameters() if w.requires_grad}
