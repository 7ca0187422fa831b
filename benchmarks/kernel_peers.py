"""The implementations that `benchmarks.kernel` compares.

Each maps (hidden, weight, targets) or (logits, targets) to per-token log-probabilities. None is
asked for more where it has the choice, apart from `act-entropy`. Peers are imported on first use,
so a missing one fails alone.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from act_kernels import linear_logprobs, logprobs

Scorer = Callable[..., Tensor]


class UnsupportedError(Exception):
    """The implementation does not run on this device."""


def _require_cuda(tensor: Tensor) -> None:
    if not tensor.is_cuda:
        raise UnsupportedError("needs a CUDA device")


def _act_head(hidden: Tensor, weight: Tensor, targets: Tensor, **options: Any) -> Tensor:
    return linear_logprobs(hidden, weight, targets, **{"entropy": False, **options}).logprobs


def _act_logits(logits: Tensor, targets: Tensor, **options: Any) -> Tensor:
    return logprobs(logits, targets, **{"entropy": False, **options}).logprobs


def _plain_logits(logits: Tensor, targets: Tensor) -> Tensor:
    return -cross_entropy(logits.float(), targets, reduction="none")


def _plain_head(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    return _plain_logits(hidden @ weight.T, targets)


def _trl_head(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    from trl.kernels import ChunkedLogProbFunction

    # The tile width that TRL's trainers pass.
    columns = 32768
    arguments = (hidden, weight, None, targets, 1.0, columns, None, 1.0, ())
    return ChunkedLogProbFunction.apply(*arguments)[0]


def _trl_logits(logits: Tensor, targets: Tensor) -> Tensor:
    if logits.is_cuda:
        # The kernel itself, whose module needs none of the trainers' dependencies.
        from trl.kernels.logprob_entropy import selective_log_softmax_and_entropy

        return selective_log_softmax_and_entropy(logits, targets)[0]
    from trl.trainer.utils import selective_log_softmax

    return selective_log_softmax(logits, targets)


def _liger_scaled(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    from liger_kernel.ops import fused_linear_scaled_cross_entropy as scaled

    return -scaled.LigerFusedLinearScaledCrossEntropyFunction.apply(hidden, weight, targets)


def _liger_fused(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    _require_cuda(hidden)
    from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy

    return -liger_fused_linear_cross_entropy(hidden, weight, targets, reduction="none")


def _cut(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    _require_cuda(hidden)
    from cut_cross_entropy import linear_cross_entropy

    return -linear_cross_entropy(hidden, weight, targets, reduction="none")


def scorers(from_logits: bool, static: bool) -> dict[str, Scorer]:
    """By name. `static` has `torch.compile` specialise on shapes, at one compilation each."""
    ours: Scorer = _act_logits if from_logits else _act_head
    plain: Scorer = _plain_logits if from_logits else _plain_head
    found: dict[str, Scorer] = {"act": ours, "act-entropy": partial(ours, entropy=True)}
    found |= {"pytorch": plain, "torch.compile": torch.compile(plain, dynamic=not static)}
    if from_logits:
        return found | {"trl": _trl_logits}
    return found | {
        "trl": _trl_head,
        "liger-scaled": _liger_scaled,
        "liger-fused": _liger_fused,
        "cut-cross-entropy": _cut,
    }
