"""Environments, by name."""

import importlib
from collections.abc import Mapping
from typing import Any

from act.envs.protocol import Demonstrator, Env, Observation, Task
from act.errors import InputError

__all__ = ["Demonstrator", "Env", "Observation", "Task", "open_env"]

_BUILT_IN = {
    "scienceworld": "act.envs.scienceworld:ScienceWorld",
    "webshop": "act.envs.webshop:WebShop",
}


def open_env(name: str, options: Mapping[str, Any] | None = None) -> Env:
    """Makes a built-in environment, or a user's `package.module:Class`. The caller closes it."""
    module, colon, attribute = _BUILT_IN.get(name, name).partition(":")
    if not (module and colon and attribute):
        raise InputError(
            f"Unknown environment {name!r}. Use {', '.join(_BUILT_IN)} or package.module:Class."
        )
    try:
        kind = getattr(importlib.import_module(module), attribute)
    except (ImportError, AttributeError) as error:
        raise InputError(
            f"Cannot import the environment {name!r}: {error}. Install it, or put it on PYTHONPATH."
        ) from error
    env: Env = kind(**(options or {}))
    return env
