"""The worker process: answers `start`, `reset`, `step`, `plan` and `expert` for its owner."""

import os
import sys
import threading
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

from act.errors import InputError, SimulatorError


def serve(connection: Connection) -> None:
    methods: dict[str, Callable[..., Any]] = {}

    def start() -> None:
        # Imported here so that the owner hears why a broken installation does not load.
        from act.envs.alfworld.experts import demonstrate
        from act.envs.alfworld.game import Game

        game = Game()
        methods.update(reset=game.begin, step=game.play, plan=game.plan)
        methods.update(expert=partial(demonstrate, game))

    methods["start"] = start
    while True:
        method, arguments = connection.recv()
        try:
            result = methods[method](*arguments)
        except InputError as error:
            result = error
        except Exception as error:
            result = SimulatorError(f"{type(error).__name__}: {error}")
        connection.send(result)


def _exit_with_owner() -> None:
    """Runs in a thread, because the planner can search for minutes without reading a request."""
    os.read(0, 1)
    os._exit(0)


if __name__ == "__main__":
    threading.Thread(target=_exit_with_owner, daemon=True).start()
    serve(Connection(int(sys.argv[1])))
