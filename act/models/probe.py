"""Finds out whether the prefix tree and the fused head reproduce a model's own forward."""

import torch
from torch import Tensor

from act.models.attention import IMPLEMENTATION, Layer, TreeAttention
from act.models.language_model import LanguageModel
from act.models.memory import is_out_of_memory
from act.models.tree import Continuation, PrefixTree

# Mean difference in log-probability that rounding can explain.
_TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 0.2}


@torch.no_grad()
def enable_tree(model: LanguageModel) -> str | None:
    """Switches `model` to the tree, or leaves it as it is and returns what prevents that."""
    module = model.causal_lm
    if getattr(module, "_is_stateful", False) or any(
        isinstance(layer, torch.nn.Conv1d) for layer in module.modules()
    ):
        return "it has recurrent or convolutional layers"
    if getattr(model.config, "attention_chunk_size", None):
        return "it attends in chunks"
    if not module.is_backend_compatible():
        return "its attention cannot be replaced"
    prompt = model.chat.text("Open the door of the")
    replies = (" kitchen and look around.", " house, then go outside.")
    probes = [Continuation(prompt, model.chat.text(reply)) for reply in replies]
    expected = torch.cat(list(model.score(probes).logprobs))
    own = module.config._attn_implementation
    module.set_attn_implementation(IMPLEMENTATION)
    model.uses_tree = True
    try:
        obstacle = _compare(model, probes, expected)
    except (NotImplementedError, TypeError, AttributeError, RuntimeError) as error:
        if is_out_of_memory(error):
            raise
        obstacle = str(error).partition("\n")[0]
    if obstacle:
        module.set_attn_implementation(own)
        model.uses_tree = False
    return obstacle


def _compare(model: LanguageModel, probes: list[Continuation], expected: Tensor) -> str | None:
    found = torch.cat(list(model.score(probes).logprobs))
    if not (found - expected).abs().mean() <= _TOLERANCE[model.dtype]:
        return "the tree does not reproduce its scores"
    # A probe is shorter than any real window, so ask the layers whether they state theirs.
    kinds = getattr(model.config, "layer_types", None) or ["sliding_attention"]
    sliding = getattr(model.config, "sliding_window", None) and "sliding_attention" in kinds
    if sliding and not any(_windows(model)):
        return "its sliding window exists only in its own mask"
    return None


def _windows(model: LanguageModel) -> list[int | None]:
    tree = PrefixTree.build([(0,)])
    attention = TreeAttention(tree, model.device)
    windows = []

    def record(layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        windows.append(layer.window)
        return attention(layer, query, key, value)

    with model.precision():
        model.hidden(model.tensor(tree.tokens), model.tensor(tree.depths), record)
    return windows
