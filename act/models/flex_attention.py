"""Attention over a large prefix tree on a GPU, as one block-sparse kernel from FlexAttention."""

import os
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from act.models.attention import Attention, Layer, TreeAttention, to_device
from act.models.tree import Indices, PrefixTree
from act_kernels.rows import triton_runs_on

_BLOCK = 128
# Below this, a GPU waits for Python with either kernel, and compiling would not be repaid.
_FEWEST_QUERIES = 2048
_HEAD_SIZES = (64, 128, 256)
# The A100 and Hopper. Smaller chips may lack the shared memory that PyTorch's tiles ask for.
_CHIPS = ((8, 0), (9, 0))


def tree_attention(
    tree: PrefixTree, device: torch.device, queries: Indices | None = None
) -> Attention:
    """Returns the faster kernel for this tree. `queries` are as in `TreeAttention`."""
    queries = np.arange(len(tree)) if queries is None else queries
    wanted = len(queries) >= _FEWEST_QUERIES and os.environ.get("ACT_FLEX_ATTENTION") == "1"
    able = wanted and triton_runs_on(device) and torch.cuda.get_device_capability(device) in _CHIPS
    kind = FlexTreeAttention if able else TreeAttention
    return kind(tree, device, queries)


class FlexTreeAttention:
    def __init__(self, tree: PrefixTree, device: torch.device, queries: Indices) -> None:
        self._tree, self._device, self._queries = tree, device, queries
        self._masks: dict[int | None, BlockMask] = {}
        self._plain: TreeAttention | None = None

    def __call__(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        sizes = query.shape[-1], value.shape[-1]
        if layer.softcap or layer.has_sinks or any(size not in _HEAD_SIZES for size in sizes):
            self._plain = self._plain or TreeAttention(self._tree, self._device, self._queries)
            return self._plain(layer, query, key, value)
        if layer.window not in self._masks:
            self._masks[layer.window] = self.mask(layer.window)
        # One layout, so that one compiled kernel serves every layer and every caller.
        states = (
            one.transpose(0, 1).contiguous()[None].transpose(1, 2) for one in (query, key, value)
        )
        mask = self._masks[layer.window]
        # Each mix of precision, head size and gradients compiles once, and PyTorch allows eight.
        with (
            torch.autocast(self._device.type, enabled=False),
            torch._dynamo.config.patch(recompile_limit=64),
        ):
            output: Tensor = _kernel()(*states, block_mask=mask, scale=layer.scale, enable_gqa=True)
        return output[0].transpose(0, 1)

    def mask(self, window: int | None) -> BlockMask:
        """Nodes are in depth-first order, so a node's descendants are those up to its end."""
        tree, device = self._tree, self._device
        floors = tree.depths[self._queries] - (window or len(tree))
        tables = [_in_blocks(one) for one in (self._queries, floors, tree.ends, tree.depths)]
        asking, floor, end, depth = (to_device(one.ravel(), device) for one in tables)

        def visible(_: Tensor, __: Tensor, row: Tensor, column: Tensor) -> Tensor:
            node = asking[row]
            return (column <= node) & (node < end[column]) & (depth[column] > floor[row])

        (first, last), (low, high) = ((t.min(1)[:, None], t.max(1)[:, None]) for t in tables[:2])
        ends, depths = tables[2:]
        starts = np.arange(len(ends)) * _BLOCK
        some = (starts <= last) & (first < ends.max(1)) & (depths.max(1) > low)
        whole = (starts + _BLOCK <= first) & (last < ends.min(1)) & (depths.min(1) > high)
        return BlockMask.from_kv_blocks(
            *_listed(some & ~whole, device),
            *_listed(whole, device),
            BLOCK_SIZE=_BLOCK,
            mask_mod=visible,
            seq_lengths=(len(self._queries), len(tree)),
        )


def _in_blocks(values: Indices) -> NDArray[np.int32]:
    return np.pad(values, (0, -len(values) % _BLOCK), "edge").astype(np.int32).reshape(-1, _BLOCK)


def _listed(chosen: NDArray[np.bool_], device: torch.device) -> tuple[Tensor, Tensor]:
    """For each block of queries: how many blocks of keys are chosen, and those first."""
    counts, order = chosen.sum(1), np.argsort(~chosen, 1, kind="stable")
    first, second = (to_device(one.astype(np.int32)[None, None], device) for one in (counts, order))
    return first, second


@cache
def _kernel() -> Callable[..., Any]:
    return torch.compile(flex_attention, dynamic=True, fullgraph=True)
