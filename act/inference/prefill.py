"""Reads prompts once: shared tokens through the tree, and earlier ones from the previous call."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from act.models.attention import Layer, TreeAttention
from act.models.language_model import LanguageModel
from act.models.tree import Indices, PrefixTree, Tokens, longest_match


@dataclass(frozen=True)
class Prefill:
    """Each layer's keys and values over the nodes, and the last hidden states of each prompt."""

    prompts: Sequence[Tokens]
    paths: list[Indices]
    states: dict[torch.nn.Module, tuple[Tensor, Tensor]]
    last_hidden: Tensor
    version: int
    computed_tokens: int

    def of(self, rows: Sequence[int]) -> "Prefill":
        """Only those prompts, over the same nodes."""
        prompts, paths = [self.prompts[row] for row in rows], [self.paths[row] for row in rows]
        return replace(self, prompts=prompts, paths=paths, last_hidden=self.last_hidden[list(rows)])


def prefill(
    model: LanguageModel,
    prompts: Sequence[Tokens],
    earlier: Prefill | None,
    counts: Sequence[int] | None = None,
) -> Prefill:
    """Computes only the nodes that `earlier` lacks, which it is emptied to make room for.

    `counts` says how many of each prompt's last hidden states are wanted, if that is not one.
    """
    tree = PrefixTree.build(prompts, model.share)
    ends = zip(tree.paths, counts or [1] * len(prompts), strict=True)
    last = np.concatenate([path[-count:] for path, count in ends])
    origin = np.full(len(tree), -1)
    reusable = earlier is not None and earlier.version == model.version and model.share
    if earlier is not None and reusable:
        order = sorted(range(len(earlier.prompts)), key=earlier.prompts.__getitem__)
        ordered = [earlier.prompts[i] for i in order]
        for prompt, path in zip(prompts, tree.paths, strict=True):
            length, match = longest_match(ordered, prompt)
            origin[path[:length]] = earlier.paths[order[match]][:length]
    # Hidden states are not kept, and the first token is drawn from that of a prompt's last.
    origin[last] = -1
    queries = np.flatnonzero(origin < 0)
    kept = earlier.states if earlier is not None and len(queries) < len(tree) else {}
    if earlier is not None and not kept:
        earlier.states.clear()
    fresh, sources = model.tensor(queries), model.tensor(origin.clip(min=0))
    over_tree = TreeAttention(tree, model.device, queries)
    states = {}

    def attention(layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if old := kept.pop(layer.module, None):
            key = old[0].index_select(1, sources).index_copy_(1, fresh, key)
            value = old[1].index_select(1, sources).index_copy_(1, fresh, value)
        states[layer.module] = key, value
        return over_tree(layer, query, key, value)

    tokens, positions = model.tensor(tree.tokens[queries]), model.tensor(tree.depths[queries])
    hidden = model.hidden(tokens, positions, attention)
    last_hidden = hidden[model.tensor(np.searchsorted(queries, last))]
    return Prefill(prompts, tree.paths, states, last_hidden, model.version, len(queries))
