"""Does a study's jobs in processes of their own, so that several can run at once."""

import json
import os
import subprocess
import sys
from queue import SimpleQueue

from act.errors import ActError, InputError
from act.runtime.console import notice
from act.runtime.workers import Supervisor, python_environment
from act_cli.study.plan import Plan

_GPUS = "CUDA_VISIBLE_DEVICES"


class Workers:
    """`work` may be called from several threads. Each process gets an equal share of the cores,
    and a GPU of its own as far as they go round."""

    def __init__(self, plan: Plan, count: int) -> None:
        import torch

        self._plan = plan
        threads = str(max(torch.get_num_threads() // count, 1))
        self._environment = python_environment(
            {"OMP_NUM_THREADS": threads, "MKL_NUM_THREADS": threads, "PYTHONIOENCODING": "utf-8"}
        )
        self._supervisor = Supervisor()
        visible = os.environ.get(_GPUS, "").split(",")
        gpus = [visible[n] if any(visible) else str(n) for n in range(torch.cuda.device_count())]
        self._places: SimpleQueue[dict[str, str]] = SimpleQueue()
        for number in range(count):
            self._places.put({_GPUS: gpus[number % len(gpus)]} if gpus else {})

    def work(self, name: str) -> None:
        """Passes on what the job says, under its name."""
        place = self._places.get()
        try:
            self._work(name, place)
        finally:
            self._places.put(place)

    def _work(self, name: str, place: dict[str, str]) -> None:
        recipe = self._plan.recipe.model_dump(mode="json")
        if self._supervisor.closed:
            raise ActError("The study has stopped.")
        with self._supervisor.launch(
            [sys.executable, "-P", "-m", "act_cli.job"],
            detached=False,
            stderr=subprocess.STDOUT,
            env={**self._environment, **place},
            encoding="utf-8",
            errors="backslashreplace",
        ) as process:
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
        self._supervisor.close(gently=True)
