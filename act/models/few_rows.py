"""Speeds up a CPU's matmuls over the few rows of a decoding step."""

from collections.abc import Callable
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn.functional import linear

from act.runtime import ranks

Matmul = Callable[[Tensor, Tensor, Tensor | None], Tensor]
"""Takes the arguments of `torch.nn.functional.linear`, and returns what that would."""

# With the weight as the left operand, MKL takes about 20% to 60% less time over these on both AMD
# Zen 3 and Intel Skylake. At 3 rows and at 64 it takes longer on Skylake.
_ROWS = 4, 48
# Packing saves about 20% to 50% in bfloat16 on AMD Zen 4, and nothing at 512 rows. In float32 on
# Zen 1, it saves 15% to 20% from 8 rows to 32.
_MOST_PACKED_ROWS, _MOST_PACKED_BYTES = 64, 2 * 10**9
# oneDNN compiles a kernel for each new shape, which a small float32 matmul does not repay.
_FEWEST_PACKED_WEIGHTS = 2**16
# Packed weights, keyed by storage and offset, since fused sampling passes temporary views of them.
_packed: WeakKeyDictionary[torch.UntypedStorage, dict[object, Tensor]] = WeakKeyDictionary()


class FewRowsLinear(torch.nn.Linear):
    """Takes over the weight and bias of a linear layer, and applies them with `matmul`."""

    def __init__(self, layer: torch.nn.Linear, matmul: Matmul) -> None:
        super().__init__(layer.in_features, layer.out_features, device="meta")
        self.weight, self.bias, self.matmul = layer.weight, layer.bias, matmul
        self.train(layer.training)

    def forward(self, input: Tensor) -> Tensor:
        return self.matmul(input, self.weight, self.bias)


def suit_few_rows(module: torch.nn.Module, device: torch.device, dtype: torch.dtype) -> None:
    """Replaces the plain linear layers in `module` for which this CPU has a faster matmul."""
    if device.type != "cpu":
        return
    layers = {name: m for name, m in module.named_modules() if type(m) is torch.nn.Linear}
    packs = _can_pack(dtype, sum(layer.weight.numel() for layer in layers.values()))
    for name, layer in layers.items():
        weight = layer.weight
        large = dtype != torch.float32 or weight.numel() >= _FEWEST_PACKED_WEIGHTS
        if packs and large and weight.dtype == dtype and not weight.requires_grad:
            module.set_submodule(name, FewRowsLinear(layer, _prepacked))
        elif dtype == torch.float32 and torch.backends.mkl.is_available():
            module.set_submodule(name, FewRowsLinear(layer, _weight_first))


def _is_decoding(input: Tensor, fewest: int, most: int) -> bool:
    return not torch.is_grad_enabled() and fewest <= input.numel() // input.shape[-1] <= most


def _weight_first(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if not _is_decoding(input, *_ROWS):
        return linear(input, weight, bias)
    output = (weight @ input.flatten(0, -2).T).T.contiguous()
    if bias is not None:
        output += bias
    return output.unflatten(0, input.shape[:-1])


def _prepacked(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Applies a frozen linear layer by oneDNN, caching its weight in the packed layout.

    oneDNN would otherwise repack the weight on every call. PyTorch calls it for bfloat16 anyway,
    but gives float32 to MKL, which is slower on AMD's chips at any number of rows.
    """
    if torch.is_grad_enabled() or input.dtype != weight.dtype:
        return linear(input, weight, bias)
    if _is_decoding(input, 1, _MOST_PACKED_ROWS):
        packed = _packed.setdefault(weight.untyped_storage(), {})
        if (place := (weight.storage_offset(), weight.shape)) not in packed:
            packed[place] = torch.ops.mkldnn._reorder_linear_weight(weight, _MOST_PACKED_ROWS)
        weight = packed[place]
    elif weight.dtype != torch.float32:
        return linear(input, weight, bias)
    output: Tensor = torch.ops.mkldnn._linear_pointwise(input, weight, bias, "none", [], "")
    return output


def _can_pack(dtype: torch.dtype, parameters: int) -> bool:
    """Packed weights are a second copy, so only a small model that is not sharded gets them."""
    features = torch.cpu.get_capabilities()
    small = parameters * dtype.itemsize <= _MOST_PACKED_BYTES
    if dtype == torch.float32:
        gains = "AMD" in features.get("cpu_name", "")
    else:
        gains = dtype == torch.bfloat16 and features.get("avx512_bf16", False)
    return bool(small and gains and torch.backends.mkldnn.is_available() and ranks.size() == 1)
