"""Times a supervised update on a GPU with each attention kernel, at several sizes of tree.

It shows from which size `ACT_FLEX_ATTENTION=1` pays.
"""

import argparse
import os
import random
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch

from act.models import flex_attention
from act.models.loading import Tuning, choose_device, prepare_model
from act.models.tree import Continuation
from act.training.learner import Learner
from act.training.losses import sft_examples
from benchmarks.harness import Report, peak_memory, seconds_per_call
from benchmarks.workloads import Setup

# Episodes, and the tokens of each.
_SHAPES = ((1, 512), (2, 512), (4, 512), (8, 512), (16, 512), (2, 4096))
_FEWEST_QUERIES = {"act-flex": 0, "act-blocks": 10**9}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.attention", description=__doc__)
    parser.add_argument("--model", default="qwen3-1.7b")
    parser.add_argument("--out", type=Path, metavar="FILE")
    options = parser.parse_args()
    os.environ["ACT_FLEX_ATTENTION"] = "1"
    setup = Setup(options.model, choose_device("cuda"), torch.bfloat16)
    learner = Learner(prepare_model(*setup.load(), setup.dtype, Tuning()), 8192)
    report, draw = Report(setup.device, options.out), random.Random(0)
    for count, length in _SHAPES:
        episodes = [tuple(draw.choices(range(3, 512), k=length)) for _ in range(count)]
        starts = range(52, length, 64)
        steps = [Continuation(one[:at], one[at : at + 12]) for one in episodes for at in starts]
        update = partial(learner.update, sft_examples(steps), 1e-5)
        for name, fewest in _FEWEST_QUERIES.items():
            with patch.object(flex_attention, "_FEWEST_QUERIES", fewest):
                first = seconds_per_call(update, setup.device)
                with peak_memory(setup.device) as peak:
                    seconds = [seconds_per_call(update, setup.device) for _ in range(3)]
            report.add(f"{count}x{length}", name, seconds, peak.total_bytes, first_seconds=first)
    report.show(as_json=False)


if __name__ == "__main__":
    main()
