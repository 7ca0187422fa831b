"""`RowKernels` that `torch.compile` fuses, for a CPU. A bias or a softcap gets the plain ones."""

import math

import torch
from torch import Tensor

from act_kernels import fused, torch_rows
from act_kernels.statistics import FLOOR, Transform


def tile_shape(device: torch.device) -> tuple[int, int]:
    return 1024, 2048


def summarise(raw: Tensor, targets: Tensor, statistics: Tensor, transform: Transform) -> None:
    fused.summarise(raw, targets, statistics, transform)


def fold(
    raw: Tensor,
    start: int,
    bias: Tensor | None,
    targets: Tensor,
    statistics: Tensor,
    transform: Transform,
    expectation: Tensor | None,
    gain: float,
) -> None:
    if bias is not None or transform.softcap is not None:
        torch_rows.fold(raw, start, bias, targets, statistics, transform, expectation, gain)
        return
    peak, mass, moment, target = statistics
    scale = 1 / transform.temperature
    # Only one tile holds a row's target, and the others add zero.
    found = torch_rows.replace_targets(raw, targets - start, -math.inf, raw.new_zeros(()))
    target.add_(found, alpha=scale)
    keep = expectation is not None
    new_peak, *sums = fused.exponentials(raw, peak.clone(), scale, transform.entropy, keep)
    shift = (peak - new_peak).clamp_(min=FLOOR)
    decay = shift.exp()
    if transform.entropy:
        moment.addcmul_(shift, mass).mul_(decay).add_(sums[1])
    mass.mul_(decay).add_(sums[0])
    peak.copy_(new_peak)
    if expectation is not None:
        expectation *= decay[:, None]


def differentiate(
    raw: Tensor,
    start: int,
    bias: Tensor | None,
    targets: Tensor,
    coefficients: Tensor,
    transform: Transform,
    out: Tensor,
) -> None:
    if bias is not None or transform.softcap is not None:
        torch_rows.differentiate(raw, start, bias, targets, coefficients, transform, out)
    else:
        fused.differentiate(raw, start, targets, coefficients, transform, out)
