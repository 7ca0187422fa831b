"""Estimates the memory, launches and reads of Qwen3-8B's jobs with default settings, with no GPU.

It traces them on fake CUDA tensors. That needs Linux, g++ and the checkout's tests.
"""

import argparse
import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

CASES = ("imitation", "critic", "eval-questions", "eval-live", "decode", "decode-live")
CARDS = (24, 80)
_LAYERS = 36


def measure(cases: list[str], cards: list[int], layers: int = _LAYERS) -> list[dict[str, Any]]:
    found, here = find_spec("torch"), Path(__file__).parent
    assert found and found.origin
    torch = Path(found.origin).parent
    with TemporaryDirectory() as scratch:
        guard = Path(scratch, "fake_cuda.so")
        build = ["g++", "-std=c++20", "-shared", "-fPIC", here / "fake_cuda.cpp", "-o", guard]
        paths = [f"-I{torch}/include", f"-L{torch}/lib", f"-Wl,-rpath,{torch}/lib", "-lc10"]
        subprocess.run([*map(str, build), *paths], check=True)
        traced = subprocess.run(
            [sys.executable, "-m", "benchmarks.gpu_jobs", json.dumps([layers, cards, cases])],
            env=os.environ | {"LD_PRELOAD": str(guard), "CUDA_VISIBLE_DEVICES": ""},
            cwd=here.parent,
            stdout=subprocess.PIPE,
            check=True,
        )
    return [json.loads(line) for line in traced.stdout.splitlines()]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_budget", description=__doc__)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--case", action="append", choices=CASES)
    parser.add_argument("--card", action="append", type=int, metavar="GIB")
    parser.add_argument("--layers", type=int, default=_LAYERS, help="fewer are quicker to trace")
    options = parser.parse_args()
    rows = measure(options.case or list(CASES), options.card or list(CARDS), options.layers)
    if options.json:
        print(json.dumps({"rows": rows}, indent=1))
        return
    for row in rows:
        print(
            f"{row['case']:<16}{row['peak_bytes'] / 2**30:>5.1f} of {row['card_gib']} GiB"
            f"{row['launches']:>9,} launches{row['host_reads']:>4} reads"
        )


if __name__ == "__main__":
    main()
