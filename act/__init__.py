"""Agentic Critical Training. `__all__` is the public API; the modules beneath it are internal."""

import importlib
from typing import TYPE_CHECKING, Any

from act.errors import ActError, InputError, SimulatorError
from act.records import State, Step

if TYPE_CHECKING:
    from act.choosing.tournament import Critic
    from act.evaluation.evaluator import evaluate
    from act.exporter import export
    from act.ranks import join_ranks
    from act.reporting import report
    from act.trainer import train
    from act.writer import CritiqueWriter

__all__ = [
    "ActError",
    "Critic",
    "CritiqueWriter",
    "InputError",
    "SimulatorError",
    "State",
    "Step",
    "evaluate",
    "export",
    "join_ranks",
    "report",
    "train",
]

# These import PyTorch or pandas, which `act --help` must not wait for.
_LAZY = {
    "Critic": "act.choosing.tournament",
    "CritiqueWriter": "act.writer",
    "evaluate": "act.evaluation.evaluator",
    "export": "act.exporter",
    "join_ranks": "act.ranks",
    "report": "act.reporting",
    "train": "act.trainer",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'act' has no attribute {name!r}")
    return getattr(importlib.import_module(_LAZY[name]), name)
