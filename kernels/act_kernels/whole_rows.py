"""Heads that hold whole rows of logits at a time, and so never compute a logit twice.

A trainable head then takes three matmuls, and a small problem only a few launches.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from act_kernels import head
from act_kernels import statistics as stats
from act_kernels.logits import StoredLogits
from act_kernels.rows import RowKernels
from act_kernels.statistics import Transform


def most_rows(hidden: Tensor, weight: Tensor, kernels: RowKernels) -> int:
    """As many as fill a tile on a GPU, or take the memory that the head's gradient takes anyway.

    None where the head would have to be converted, or is frozen and has a gradient to pass on: the
    tiled heads then take no more matmuls, and keep no logits.
    """
    trained = weight.requires_grad and torch.is_grad_enabled()
    frozen = hidden.requires_grad and torch.is_grad_enabled() and not trained
    if frozen or weight.dtype != head.matmul_dtype(hidden, weight):
        return 0
    in_a_tile = math.prod(kernels.tile_shape(hidden.device)) // len(weight) if hidden.is_cuda else 0
    return max(in_a_tile, weight.shape[1] if trained else 0)


def at_once(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    transform: Transform,
    kernels: RowKernels,
    entropy_grad: bool,
) -> tuple[Tensor, ...]:
    logits = _Product.apply(hidden, weight, targets)
    results: tuple[Tensor, ...] = StoredLogits.apply(
        logits, targets, transform, kernels, entropy_grad
    )
    return results


class _Product(torch.autograd.Function):
    """`hidden @ weight.T`, but for `head.offsets`. Autocast would change a plain one."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
        ctx.save_for_backward(hidden, weight)
        hidden = hidden.to(weight.dtype)
        out = hidden.new_empty(len(hidden), len(weight))
        return head.product(hidden, weight, head.offsets(hidden, weight, targets), out)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight = ctx.saved_tensors
        return (
            _mm(grad, weight, grad.dtype) if ctx.needs_input_grad[0] else None,
            _mm(grad.T, hidden, grad.dtype) if ctx.needs_input_grad[1] else None,
            None,
        )


def _mm(left: Tensor, right: Tensor, dtype: torch.dtype) -> Tensor:
    out = left.new_empty(len(left), right.shape[1], dtype=dtype)
    return torch.mm(left.to(dtype), right.to(dtype), out=out)


class KnownGradientHead(torch.autograd.Function):
    """Finds both gradients in the forward pass, for an upstream gradient known but for a factor."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        targets: Tensor,
        transform: Transform,
        kernels: RowKernels,
        known: Tensor,
        height: int,
    ) -> tuple[Tensor, Tensor]:
        dtype = weight.dtype
        hidden = hidden.to(dtype)
        statistics = stats.initial(len(hidden), hidden.device)
        hidden_grad = torch.empty(hidden.shape, dtype=dtype, device=hidden.device)
        weight_grad = torch.empty(weight.shape, dtype=torch.float32, device=hidden.device)
        buffer = hidden.new_empty(height, len(weight))
        for first in range(0, len(hidden), height):
            rows = slice(first, first + height)
            own, wanted = statistics[:, rows], targets[rows]
            offset = head.offsets(hidden[rows], weight, wanted)
            tile = head.product(hidden[rows], weight, offset, buffer[: len(wanted)])
            kernels.summarise(tile, wanted, own, transform)
            coefficients = stats.coefficients(own, wanted, known[rows], None)
            kernels.differentiate(tile, 0, None, wanted, coefficients, transform, tile)
            torch.mm(tile, weight, out=hidden_grad[rows])
            head.accumulate(weight_grad, tile.T, hidden[rows], beta=int(first > 0))
        logprobs, entropy = stats.scores(statistics, targets, transform.entropy)
        ctx.save_for_backward(hidden_grad, weight_grad, known, targets < 0)
        ctx.mark_non_differentiable(entropy)
        ctx.dtype = dtype
        return logprobs, entropy

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        hidden_grad, weight_grad, known, ignored = ctx.saved_tensors
        grad, known = (one.double().masked_fill(ignored, 0) for one in (grad, known))
        factor = (grad * known).sum() / known.square().sum().clamp(min=1e-300)
        # Loss scaling expects gradients that are not finite to pass through.
        differs = (grad - factor * known).norm() > 0.01 * grad.norm()
        torch._assert_async(~differs, "the gradient is not a multiple of logprob_grad")
        scaled = torch.empty_like(weight_grad, dtype=ctx.dtype)
        torch.mul(weight_grad, factor.float(), out=scaled)
        return hidden_grad * factor.float(), scaled, None, None, None, None, None
