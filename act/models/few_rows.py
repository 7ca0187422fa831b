"""Speeds up the float32 matmuls of a decoding step on a CPU."""

import torch
from torch import Tensor

# With the weight as the left operand, MKL takes about 20% to 60% less time over these on both AMD
# Zen 3 and Intel Skylake. At 3 rows and at 64 it takes longer on Skylake.
_ROWS = range(4, 49)


class _WeightFirst(torch.nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        if torch.is_grad_enabled() or input.numel() // self.in_features not in _ROWS:
            return super().forward(input)
        output = (self.weight @ input.flatten(0, -2).T).T.contiguous()
        if self.bias is not None:
            output += self.bias
        return output.unflatten(0, input.shape[:-1])


def suit_few_rows(module: torch.nn.Module, device: torch.device, dtype: torch.dtype) -> None:
    if device.type == "cpu" and dtype == torch.float32 and torch.backends.mkl.is_available():
        for layer in module.modules():
            if type(layer) is torch.nn.Linear:
                layer.__class__ = _WeightFirst
