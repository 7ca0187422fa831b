"""The official engine, in a process of its own, since TextWorld's parser is not thread-safe."""

from functools import cache
from pathlib import Path
from typing import Any

from act.errors import SimulatorError
from act.runtime.workers import PythonWorker, WorkerError


class OfficialEngine(PythonWorker):
    def __init__(self, data: Path) -> None:
        # Importing alfworld creates ALFWORLD_DATA, and the engine iterates over sets of strings.
        super().__init__(
            _load, quiet=True, ALFWORLD_DATA=str(data), PYTHONHASHSEED="0", OMP_NUM_THREADS="1"
        )

    def ask(self, request: str, *arguments: Any, seconds: float) -> Any:
        """`request` is `reset`, `step`, `plan` or `expert`. The first and last begin a game."""
        try:
            if request in ("reset", "expert"):
                self.start()
            return self.call(_answer, request, *arguments, seconds=seconds)
        except (WorkerError, SimulatorError) as error:
            self.kill()
            raise SimulatorError(f"ALFWorld failed in {request}: {error}.") from error


@cache
def _game() -> Any:
    from act.envs.alfworld.game import Game

    return Game()


def _load() -> None:
    _game()


def _answer(request: str, *arguments: Any) -> Any:
    from act.envs.alfworld.experts import demonstrate

    game = _game()
    if request == "expert":
        return demonstrate(game, *arguments)
    return {"reset": game.begin, "step": game.play, "plan": game.plan}[request](*arguments)
