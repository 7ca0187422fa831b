"""How near a whole update comes to the CPU's matmul rate.

The limit is the time that the update's linear layers and head would take at the rate of a large
matmul. Attention and everything else count against act.
"""

import argparse
import math
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch.utils.flop_counter import FlopCounterMode

from act.models import attention
from act.models.loading import choose_device, choose_dtype
from benchmarks import act_step
from benchmarks.harness import seconds_per_call
from benchmarks.workloads import CASES, Setup, workload

_SIDE = 2048


def matmul_rate(setup: Setup) -> float:
    """Operations a second, at the best of ten tries."""
    left, right, out = torch.randn(3, _SIDE, _SIDE, dtype=setup.dtype)
    product = partial(torch.mm, left, right, out=out)
    return 2 * _SIDE**3 / min(seconds_per_call(product, setup.device) for _ in range(10))


def _packed_operations(inputs: torch.Size, *_: Any, out_shape: torch.Size, **__: Any) -> int:
    return 2 * inputs[-1] * math.prod(out_shape)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.matmul_share", description=__doc__)
    parser.add_argument("--case", action="append", choices=CASES)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    options = parser.parse_args()
    device = choose_device("cpu")
    setup = Setup(options.model, device, choose_dtype("auto", device))
    for case in options.case or CASES:
        update = act_step.prepare(setup, workload(case), 1)
        # Attention is not to be counted, so here it must not run as plain matmuls.
        fused = patch.object(attention, "prefers_matmuls", return_value=False)
        packed = {torch.ops.mkldnn._linear_pointwise: _packed_operations}
        with FlopCounterMode(display=False, custom_mapping=packed) as counter, fused:
            update()
        counts = counter.get_flop_counts()["Global"]
        update()
        work = sum(counts.get(one, 0) for one in (torch.ops.aten.mm, torch.ops.aten.addmm, *packed))
        rate, (seconds,) = matmul_rate(setup), update()
        print(
            f"{case:<10}{seconds:6.1f} s, against {work / rate:.1f} s for {work / 1e9:,.0f} GFLOP "
            f"at {rate / 1e9:.0f} GFLOP/s: {work / rate / seconds:.0%}",
            flush=True,
        )


if __name__ == "__main__":
    main()
