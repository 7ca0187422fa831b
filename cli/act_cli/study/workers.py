"""Does a study's jobs in processes of their own, so that several can run at once."""

import json
import os
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from act.errors import ActError, InputError
from act.runtime.console import notice
from act_cli.study.plan import Plan


class Workers:
    """`work` may be called from several threads. Each process gets an equal share of the cores."""

    def __init__(self, plan: Plan, count: int) -> None:
        import torch

        self._plan = plan
        threads = str(max(torch.get_num_threads() // count, 1))
        self._environment = os.environ | {
            "OMP_NUM_THREADS": threads,
            "MKL_NUM_THREADS": threads,
            "PYTHONIOENCODING": "utf-8",
            # A user's own environment or method must be found there as it is here.
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        }
        self._processes: list[subprocess.Popen[str]] = []
        self._stopped = False
        self._starting = threading.Lock()

    def work(self, name: str) -> None:
        """Passes on what the job says, under its name."""
        recipe = self._plan.recipe.model_dump(mode="json")
        with self._start() as process:
            assert process.stdin is not None and process.stdout is not None
            with process.stdin:
                json.dump([recipe, str(self._plan.out), name], process.stdin)
            for line in process.stdout:
                notice(f"{name}: {line.rstrip()}")
        if process.returncode:
            fault = InputError if process.returncode == 2 else ActError
            raise fault(
                f"{name} ended with status {process.returncode}; its last lines are above. "
                "The same command goes on from what is finished."
            )

    def stop(self) -> None:
        """Asks every process to end. One that is training saves a checkpoint first."""
        with self._starting:
            self._stopped = True
            for process in self._processes:
                process.terminate()

    @contextmanager
    def _start(self) -> Iterator[subprocess.Popen[str]]:
        with self._starting:
            if self._stopped:
                raise ActError("The study has stopped.")
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "act_cli.job"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                env=self._environment,
                encoding="utf-8",
                errors="backslashreplace",
            )
            self._processes.append(process)
        with process:
            yield process
