"""Speeds up the matmuls of a decoding step on a CPU."""

from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from act.runtime import ranks

# With the weight as the left operand, MKL takes about 20% to 60% less time over these on both AMD
# Zen 3 and Intel Skylake. At 3 rows and at 64 it takes longer on Skylake.
_ROWS = 4, 48
# Packing saves about 20% to 50% on AMD Zen 4, and nothing at 512 rows.
_MOST_PACKED_ROWS, _MOST_PACKED_PARAMETERS = 64, 10**9
# By storage, and then by place in it, since sampling joins a layer's weights in a passing view.
_packed: WeakKeyDictionary[torch.UntypedStorage, dict[object, Tensor]] = WeakKeyDictionary()


def _is_decoding(input: Tensor, fewest: int, most: int) -> bool:
    # torch.compile cannot trace a size's membership of a range.
    return not torch.is_grad_enabled() and fewest <= input.numel() // input.shape[-1] <= most


class _WeightFirst(torch.nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        if not _is_decoding(input, *_ROWS):
            return super().forward(input)
        output = (self.weight @ input.flatten(0, -2).T).T.contiguous()
        if self.bias is not None:
            output += self.bias
        return output.unflatten(0, input.shape[:-1])


class _Packed(torch.nn.Linear):
    """For a frozen bf16 weight, which oneDNN would otherwise lay out anew in every call."""

    def forward(self, input: Tensor) -> Tensor:
        if not _is_decoding(input, 1, _MOST_PACKED_ROWS) or input.dtype != self.weight.dtype:
            return super().forward(input)
        packed = _packed.setdefault(self.weight.untyped_storage(), {})
        if (place := (self.weight.storage_offset(), self.weight.shape)) not in packed:
            packed[place] = torch.ops.mkldnn._reorder_linear_weight(self.weight, _MOST_PACKED_ROWS)
        linear = torch.ops.mkldnn._linear_pointwise
        output: Tensor = linear(input, packed[place], self.bias, "none", [], "")
        return output


PLAIN = torch.nn.Linear, _WeightFirst, _Packed
"""The kinds of layer that compute `input @ weight.T + bias`, and nothing else."""


def suit_few_rows(module: torch.nn.Module, device: torch.device, dtype: torch.dtype) -> None:
    layers = [layer for layer in module.modules() if type(layer) is torch.nn.Linear]
    if device.type == "cpu" and dtype == torch.float32 and torch.backends.mkl.is_available():
        for layer in layers:
            layer.__class__ = _WeightFirst
    elif device.type == "cpu" and _can_pack(layers):
        for layer in layers:
            if layer.weight.dtype == torch.bfloat16 and not layer.weight.requires_grad:
                layer.__class__ = _Packed


def _can_pack(layers: list[torch.nn.Linear]) -> bool:
    """The packed weights are a second copy, which sharding would defeat."""
    small = sum(layer.weight.numel() for layer in layers) <= _MOST_PACKED_PARAMETERS
    native = torch.cpu.get_capabilities().get("avx512_bf16", False)
    return bool(small and native and torch.backends.mkldnn.is_available() and ranks.size() == 1)
