"""Keeps the output of the layers below an adapter, which later epochs would compute again."""

from collections.abc import Callable, Hashable
from contextlib import ExitStack
from itertools import takewhile
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from transformers.modeling_layers import GradientCheckpointingLayer

_MOST_BYTES = 1 << 30


class FrozenLayerCache:
    """An entry is one whole micro-batch, so a hit gives the very bits that computing would.

    Once it is full it takes no more. In shuffled epochs, an eviction would gain nothing.
    """

    def __init__(self, layers: list[torch.nn.Module]) -> None:
        self._layers = layers
        self._outputs: dict[Hashable, Tensor] = {}
        self._bytes = 0

    @classmethod
    def of(cls, model: Any) -> "FrozenLayerCache | None":
        """None if no layer is frozen, or if upper layers borrow the keys of lower ones."""
        layers = (m for m in model.modules() if isinstance(m, GradientCheckpointingLayer))
        frozen = list(takewhile(lambda m: not any(w.requires_grad for w in m.parameters()), layers))
        borrows = getattr(model.config.get_text_config(), "num_kv_shared_layers", 0)
        return cls(frozen) if frozen and not borrows else None

    def run(self, key: Hashable, forward: Callable[[], Tensor]) -> Tensor:
        """`forward()`, whose input `key` must determine."""
        if (stored := self._outputs.get(key)) is None:
            with self._layers[-1].register_forward_hook(lambda _, __, out: self._keep(key, out)):
                return forward()
        with ExitStack() as patches:
            for layer in self._layers:
                patches.enter_context(
                    patch.object(layer, "forward", lambda *_, **__: stored.clone())
                )
            return forward()

    def _keep(self, key: Hashable, output: Any) -> None:
        # With trained embeddings, the output has a gradient and changes from step to step.
        fixed = isinstance(output, Tensor) and not output.requires_grad
        if fixed and self._bytes + output.nbytes <= _MOST_BYTES:
            self._outputs[key] = output.clone()
            self._bytes += output.nbytes
