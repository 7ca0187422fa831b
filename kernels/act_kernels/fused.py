"""Passes over logits on a CPU, fused by `torch.compile`. They take two where eager ones take eight.

The `compiled` backend always uses them, and the `torch` one for large stored logits. There size
alone decides whether they serve, so a resumed run gets the same bits.
"""

import math
import warnings
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from act_kernels.statistics import FLOOR, Transform

# Below this many logits, the seconds that compiling takes would hardly be repaid.
_FEWEST_LOGITS = 2**24


def suit(raw: Tensor) -> bool:
    return raw.is_cpu and raw.numel() >= _FEWEST_LOGITS and raw.stride(1) == 1 and compiles()


def summarise(raw: Tensor, targets: Tensor, statistics: Tensor, transform: Transform) -> None:
    scale = 1 / transform.temperature
    found = _compiled(_sums)(raw.detach(), *_columns(raw, targets), scale, transform.entropy)
    statistics[: len(found)] = torch.stack(found)
    statistics[3] = raw.gather(1, targets.clamp(min=0)[:, None])[:, 0].float() * scale


def exponentials(
    raw: Tensor, peak: Tensor, scale: float, entropy: bool, keep: bool
) -> list[Tensor]:
    """A tile's new peak, its mass and perhaps its moment. `keep` leaves exp(z - peak) in `raw`."""
    found: list[Tensor] = _compiled(_exponentials)(raw, peak, scale, entropy, keep)
    return found


def differentiate(
    raw: Tensor,
    start: int,
    targets: Tensor,
    coefficients: Tensor,
    transform: Transform,
    out: Tensor,
) -> None:
    scale = 1 / transform.temperature
    # The compiler cannot write to a tensor that it is also given a detached view of.
    source = raw if out is raw else raw.detach()
    _compiled(_gradient)(source, coefficients[:3, :, None].contiguous(), scale, out)
    rows = ((start <= targets) & (targets < start + raw.shape[1])).nonzero()[:, 0]
    out[rows, targets[rows] - start] = (coefficients[3, rows] * scale).to(out.dtype)
    # A caller's logits may hold anything in ignored rows, NaN included.
    out.index_fill_(0, (targets < 0).nonzero()[:, 0], 0)


def _columns(raw: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    # With 32 bits, a comparison fills the same vector as the logits.
    return torch.arange(raw.shape[1], dtype=torch.int32), targets.int()[:, None]


def _sums(
    raw: Tensor, columns: Tensor, targets: Tensor, scale: float, entropy: bool
) -> list[Tensor]:
    # Each pass masks the target for itself. The compiler would store masked logits that both
    # read, which doubles the time.
    largest = torch.where(columns == targets, -math.inf, raw.float()).amax(1)
    peak = (largest * scale).clamp(min=torch.finfo(torch.float32).min)
    centred = (raw.float() * scale - peak[:, None]).clamp(min=FLOOR)
    centred = torch.where(columns == targets, FLOOR, centred)
    weights = centred.exp()
    return [peak, weights.sum(1), *([(weights * centred).sum(1)] if entropy else [])]


def _exponentials(
    raw: Tensor, peak: Tensor, scale: float, entropy: bool, keep: bool
) -> list[Tensor]:
    peak = torch.maximum(peak, raw.float().amax(1) * scale)
    centred = (raw.float() * scale - peak[:, None]).clamp(min=FLOOR)
    weights = centred.exp()
    found = [peak, weights.sum(1), *([(weights * centred).sum(1)] if entropy else [])]
    if keep:
        raw.copy_(weights)
    return found


def _gradient(raw: Tensor, coefficients: Tensor, scale: float, out: Tensor) -> None:
    peak, constant, linear = coefficients
    centred = (raw.float() * scale - peak).clamp(FLOOR, 0)
    gradient = centred.exp() * (constant + linear * centred)
    out.copy_(torch.where(centred <= FLOOR, 0, gradient) * scale)


@cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, dynamic=True)


@cache
def compiles() -> bool:
    try:
        torch.compile(torch.neg)(torch.ones(2))
    except RuntimeError as error:
        cause = str(error).strip().partition("\n")[0]
        warnings.warn(f"torch.compile cannot run, so scoring is slower: {cause}", stacklevel=1)
        return False
    return True
