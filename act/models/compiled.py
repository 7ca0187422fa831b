"""Has `torch.compile` fuse the norms and MLPs of the passes that compute a gradient.

Attention stays as it is, since its blocks differ in every call. So do sampling and scoring, whose
small steps lose as much to the compiler's guards as fusing saves.
"""

from collections.abc import Callable
from typing import Any

import torch
from transformers.modeling_layers import GradientCheckpointingLayer

from act.errors import InputError
from act.models.checkpoint import is_mixture


def compile_layers(decoder: torch.nn.Module) -> None:
    parts = [
        part
        for layer in decoder.modules()
        if isinstance(layer, GradientCheckpointingLayer)
        for part in layer.children()
        if type(part).__name__.endswith(("Norm", "MLP")) and not is_mixture(part)
    ]
    for part in parts:
        part.forward = _compiled_for_training(part.forward)


def _compiled_for_training(eager: Callable[..., Any]) -> Callable[..., Any]:
    compiled = torch.compile(eager, dynamic=True)

    def forward(*args: Any, **kwargs: Any) -> Any:
        try:
            return (compiled if torch.is_grad_enabled() else eager)(*args, **kwargs)
        except torch._dynamo.exc.TorchDynamoException as error:
            cause = str(getattr(error, "inner_exception", error)).strip().partition("\n")[0]
            raise InputError(
                f"torch.compile failed: {cause}. On a CPU it needs a C++ compiler. "
                "--set torch_compile=false does without it."
            ) from error

    return forward
