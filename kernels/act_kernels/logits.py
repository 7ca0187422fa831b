"""Scores from logits that already exist: one read in forward, a read and a write in backward."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from act_kernels import statistics as stats
from act_kernels.rows import RowKernels
from act_kernels.statistics import Transform


def _matrices(logits: Tensor, first: int = 0) -> Iterator[tuple[slice, Tensor]]:
    """The flattened rows as 2-D views, since reshaping `logits[:, :-1]` would copy all of it."""
    if not logits.numel():
        return
    try:
        matrix = logits.view(-1, logits.shape[-1])
    except RuntimeError:
        for index, part in enumerate(logits):
            yield from _matrices(part, first + index * part.shape[:-1].numel())
    else:
        yield slice(first, first + len(matrix)), matrix


class StoredLogits(torch.autograd.Function):
    """Takes logits of any leading shape and flat targets; returns flat scores."""

    @staticmethod
    def forward(
        ctx: Any,
        logits: Tensor,
        targets: Tensor,
        transform: Transform,
        kernels: RowKernels,
        entropy_grad: bool,
    ) -> tuple[Tensor, Tensor]:
        statistics = stats.initial(len(targets), logits.device)
        for rows, matrix in _matrices(logits):
            kernels.summarise(matrix, targets[rows], statistics[:, rows], transform)
        logprobs, entropy = stats.scores(statistics, targets, transform.entropy)
        ctx.save_for_backward(logits, targets, statistics)
        ctx.transform, ctx.kernels = transform, kernels
        ctx.set_materialize_grads(False)
        if not entropy_grad:
            ctx.mark_non_differentiable(entropy)
        return logprobs, entropy

    @staticmethod
    @once_differentiable
    def backward(
        ctx: Any, logprob_grad: Tensor | None, entropy_grad: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        logits, targets, statistics = ctx.saved_tensors
        coefficients = stats.coefficients(statistics, targets, logprob_grad, entropy_grad)
        gradient = logits.new_empty(len(targets), logits.shape[-1])
        for rows, matrix in _matrices(logits):
            ctx.kernels.differentiate(
                matrix, 0, None, targets[rows], coefficients[:, rows], ctx.transform, gradient[rows]
            )
        return gradient.view(logits.shape), None, None, None, None
