"""Compares `act train --dry-run` with the real run, on three stages. Each has its own process.

python -m benchmarks.dry_run RUN
"""

import argparse
import json
import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import act
from act.data.runs import Run
from act.models.loading import choose_device
from act.runtime.files import read_jsonl
from act.training.estimate import peak_bytes

STAGES: dict[str, dict[str, Any]] = {
    "imitation": {"steps": 24, "states_per_episode": 50},
    "critic": {"steps": 20, "judge": "direct"},
    "action-rl": {"steps": 12, "samples_per_prompt": 4, "max_reply_tokens": 20},
}


def _estimated(stage: str, run: Path, settings: dict[str, Any]) -> dict[str, Any]:
    return act.dry_run(stage, Run.open(run).data, model=run, settings=settings)


def _real(stage: str, run: Path, settings: dict[str, Any]) -> dict[str, Any]:
    with TemporaryDirectory() as scratch:
        out = act.train(stage, Run.open(run).data, Path(scratch, "r"), init=run, settings=settings)
        seconds = sum(row["seconds"] for row in read_jsonl(out / "metrics.jsonl"))
    return {"seconds": seconds, "peak_bytes": peak_bytes(choose_device())}


def _alone(work: Callable[..., dict[str, Any]], *arguments: Any) -> dict[str, Any]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(work, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="the run to start from, with its own data")
    run = parser.parse_args().run
    for stage, own in STAGES.items():
        settings = own | {"episodes_per_step": 1}
        guess, real = (_alone(work, stage, run, settings) for work in (_estimated, _real))
        row = {key: [round(guess[key]), round(real[key])] for key in real}
        errors = {f"{key}_error": round(guess[key] / real[key] - 1, 2) for key in real}
        print(json.dumps({"stage": stage, **row, **errors}), flush=True)


if __name__ == "__main__":
    main()
