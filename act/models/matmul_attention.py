"""Attention as plain bfloat16 matmuls, for a CPU that has instructions for them.

There PyTorch's fused attention runs at the speed of float32, and this takes less than half its
time. Scores are rounded to bfloat16, as in transformers' eager attention.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

# oneDNN compiles a kernel for each new shape, which a few queries do not repay.
_FEWEST_QUERIES = 32


def is_fast_for(states: Tensor) -> bool:
    return states.device.type == "cpu" and states.dtype == torch.bfloat16 and _has_fast_matmuls()


def suits(query: Tensor) -> bool:
    return query.shape[-2] >= _FEWEST_QUERIES and is_fast_for(query)


@cache
def _has_fast_matmuls() -> bool:
    """With AMX, the fused attention has bfloat16 kernels of its own."""
    features = torch.cpu.get_capabilities()
    return bool(features.get("avx512_bf16") and not features.get("amx_bf16"))


class MatmulAttention(torch.autograd.Function):
    """Takes (batch, tokens, size) tensors and an additive mask.

    Backward computes the weights again, so that memory stays linear in the tokens.
    """

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float
    ) -> Tensor:
        ctx.save_for_backward(query, key, value, mask)
        ctx.scale = scale
        return weights(query, key, mask, scale) @ value

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, mask = ctx.saved_tensors
        grad, shares = grad.contiguous(), weights(query, key, mask, ctx.scale)
        scores = torch.ops.aten._softmax_backward_data(grad @ value.mT, shares, -1, shares.dtype)
        scale = ctx.scale
        return (scores @ key) * scale, (scores.mT @ query) * scale, shares.mT @ grad, None, None


def weights(query: Tensor, key: Tensor, mask: Tensor, scale: float) -> Tensor:
    return ((query * scale) @ key.mT).add_(mask).softmax(-1)
