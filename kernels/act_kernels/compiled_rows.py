"""The row kernels for large stored logits on a CPU, fused by `torch.compile`.

Eager PyTorch takes eight passes over such logits, and these take two. Size alone decides whether
they serve, so a resumed run gets the same bits.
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
    return raw.is_cpu and raw.numel() >= _FEWEST_LOGITS and raw.stride(1) == 1 and _compiles()


def summarise(raw: Tensor, targets: Tensor, statistics: Tensor, transform: Transform) -> None:
    scale = 1 / transform.temperature
    found = _compiled(_sums)(raw.detach(), *_columns(raw, targets), scale, transform.entropy)
    statistics[: len(found)] = torch.stack(found)
    statistics[3] = raw.gather(1, targets.clamp(min=0)[:, None])[:, 0].float() * scale


def differentiate(
    raw: Tensor, targets: Tensor, coefficients: Tensor, transform: Transform, out: Tensor
) -> None:
    scale = 1 / transform.temperature
    # The compiler cannot write to a tensor that it is also given a detached view of.
    source = raw if out is raw else raw.detach()
    _compiled(_gradient)(source, *_columns(raw, targets), coefficients, scale, out)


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


def _gradient(
    raw: Tensor, columns: Tensor, targets: Tensor, coefficients: Tensor, scale: float, out: Tensor
) -> None:
    peak, constant, linear, at_target = coefficients[:, :, None]
    centred = (raw.float() * scale - peak).clamp(FLOOR, 0)
    gradient = centred.exp() * (constant + linear * centred)
    gradient = torch.where((centred <= FLOOR) | (targets < 0), 0, gradient)
    out.copy_(torch.where(columns == targets, at_target, gradient) * scale)


@cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, dynamic=True)


@cache
def _compiles() -> bool:
    try:
        torch.compile(torch.neg)(torch.ones(2))
    except RuntimeError as error:
        cause = str(error).strip().partition("\n")[0]
        warnings.warn(f"torch.compile cannot run, so scoring is slower: {cause}", stacklevel=1)
        return False
    return True
