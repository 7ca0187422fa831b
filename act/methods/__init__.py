"""The stages. A new method adds a module and a row here."""

import importlib
from typing import TYPE_CHECKING

from act.errors import InputError

if TYPE_CHECKING:
    from act.training.method import Method

# Each module has a `METHOD`. They load on demand, because they import PyTorch.
STAGES = {
    "critic": "act.methods.critic",
    "imitation": "act.methods.imitation",
    "action-rl": "act.methods.action_rl",
    "early-experience": "act.methods.early_experience",
    "dpo": "act.methods.dpo",
    "choice": "act.methods.choice",
    "lac": "act.methods.lac",
    "nlac": "act.methods.nlac",
    "critique-grpo": "act.methods.critique_grpo",
    "rl4f": "act.methods.rl4f",
}


def method_for(stage: str) -> "Method":
    if stage not in STAGES:
        raise InputError(f"Unknown stage {stage!r}. Use one of: {', '.join(STAGES)}.")
    method: Method = importlib.import_module(STAGES[stage]).METHOD
    return method
