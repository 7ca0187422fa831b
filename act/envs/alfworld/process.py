"""The worker process as its owner sees it. Every wait has a deadline."""

import os
import subprocess
import sys
import threading
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from act.errors import InputError, SimulatorError

_SECONDS_TO_START = 120
_SECONDS_TO_DIE = 10


class Worker:
    """One game engine in a process of its own, since TextWorld's parser is not thread-safe.

    A failure kills the process, and `start` makes another. `close` is final, and may come from
    any thread. The process also exits when Python does, because its standard input closes.
    """

    def __init__(self, data: Path) -> None:
        self._data = data
        self._lock = threading.Lock()
        self._closed = False
        self._process: subprocess.Popen[bytes] | None = None
        self._connection: Connection | None = None

    @property
    def pid(self) -> int | None:
        process = self._process
        return process.pid if process and process.poll() is None else None

    def start(self) -> None:
        """Starts the process, unless it is running."""
        if self.pid is not None:
            return
        self._kill()
        # Importing alfworld creates ALFWORLD_DATA, and the engine iterates over sets of strings.
        variables = {
            "ALFWORLD_DATA": str(self._data),
            "PYTHONHASHSEED": "0",
            "OMP_NUM_THREADS": "1",
        }
        self._connection, theirs = Pipe()
        with self._lock, theirs:
            if self._closed:
                raise SimulatorError("ALFWorld has been closed.")
            # multiprocessing would import the caller's main module again, and PyTorch with it.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "act.envs.alfworld.worker", str(theirs.fileno())],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=os.environ | variables,
                # Ctrl-C should reach the owner alone, and not look like a simulator's crash.
                start_new_session=True,
            )
        self.call("start", seconds=_SECONDS_TO_START)

    def call(self, method: str, *arguments: Any, seconds: float) -> Any:
        assert self._connection is not None
        try:
            self._connection.send((method, arguments))
            if not self._connection.poll(seconds):
                raise SimulatorError(f"no answer within {seconds:g} s")
            result = self._connection.recv()
            if isinstance(result, SimulatorError):
                raise result
        except BaseException as error:
            # After an interruption, a late answer would be taken for that of the next call.
            self._kill()
            if not isinstance(error, SimulatorError | EOFError | OSError):
                raise
            reason = error if isinstance(error, SimulatorError) else "its process ended"
            raise SimulatorError(f"ALFWorld failed in {method}: {reason}.") from error
        if isinstance(result, InputError):
            raise result
        return result

    def close(self) -> None:
        with self._lock:
            self._closed = True
        self._kill()

    def _kill(self) -> None:
        process = self._process
        if process is not None:
            process.kill()
            process.wait(_SECONDS_TO_DIE)
            if process.stdin:
                process.stdin.close()
