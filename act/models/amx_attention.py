"""Attention for training in bfloat16 on a CPU with AMX.

There PyTorch's fused attention has a fast forward pass and a slow backward one. This keeps the
first and does the second by plain matmuls. On one thread that saves about 30% of the two together,
and on two threads we measured no gain.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable


def suits(query: Tensor) -> bool:
    return query.is_cpu and query.dtype == torch.bfloat16 and query.requires_grad and _has_amx()


@cache
def _has_amx() -> bool:
    return bool(torch.cpu.get_capabilities().get("amx_bf16"))


class AmxAttention(torch.autograd.Function):
    """Takes (heads, tokens, size) tensors, and an additive mask that the heads share."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float
    ) -> Tensor:
        fused = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
        output, logsumexp = fused(query[None], key[None], value[None], attn_mask=mask, scale=scale)
        ctx.save_for_backward(query, key, value, mask, output[0], logsumexp[0])
        ctx.scale = scale
        attended: Tensor = output[0]
        return attended

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, mask, output, logsumexp = ctx.saved_tensors
        # The matmul subtracts this before it rounds, so the scores that matter stay precise. What
        # rounding it loses scales a whole row of weights, and is put back through the gradient.
        shift = logsumexp.to(query.dtype)[..., None]
        grad = (grad * (shift - logsumexp[..., None]).exp()).to(query.dtype).contiguous()
        mean = (grad.float() * output).sum(-1, keepdim=True).to(query.dtype)
        grads = [one.new_empty(one.shape) for one in (query, key, value)]
        # One head's weights stay in the cache.
        for head, (q, k, v, g) in enumerate(zip(query, key, value, grad, strict=True)):
            weights = (mask - shift[head]).addmm_(q, k.T, alpha=ctx.scale).exp_()
            scores = torch.addmm(-mean[head], g, v.T).mul_(weights)
            grads[0][head], grads[1][head] = scores @ k, (q.T @ scores).T
            grads[2][head] = (g.T @ weights).T
        return grads[0].mul_(ctx.scale), grads[1].mul_(ctx.scale), grads[2], None, None
