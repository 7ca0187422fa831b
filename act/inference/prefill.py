"""Reads prompts once: shared tokens through the tree, and earlier ones from the previous call."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from act.models.attention import Layer
from act.models.flex_attention import tree_attention
from act.models.language_model import LanguageModel
from act.models.recurrence import States, TreeRecurrence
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
    recurrent: States
    """The states after each prompt's last node, and after the node that it went on from."""


class Reader:
    """Keeps its last prefill for the next, and counts the tokens that decoders read."""

    def __init__(self, model: LanguageModel) -> None:
        self.model = model
        self.last: Prefill | None = None
        self.computed_tokens = 0

    @property
    def held_tokens(self) -> int:
        return max(int(path[-1]) + 1 for path in self.last.paths) if self.last else 0

    def read(self, prompts: Sequence[Tokens], counts: Sequence[int] | None = None) -> Prefill:
        earlier, self.last = self.last, None
        self.last = prefill(self.model, prompts, earlier, counts)
        self.computed_tokens += self.last.computed_tokens
        return self.last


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
    counts = counts or [1] * len(prompts)
    last = np.concatenate([path[-count:] for path, count in zip(tree.paths, counts, strict=True)])
    origin = np.full(len(tree), -1)
    reusable = earlier is not None and earlier.version == model.version and model.share
    # A recurrent layer can go on only from a node whose state was kept.
    anchors, redone = dict[int, int](), [last]
    if earlier is not None and reusable:
        order = sorted(range(len(earlier.prompts)), key=earlier.prompts.__getitem__)
        ordered = [earlier.prompts[i] for i in order]
        held = list(next(iter(earlier.recurrent.values()), ()))
        for prompt, path, count in zip(prompts, tree.paths, counts, strict=True):
            length, match = longest_match(ordered, prompt)
            old = earlier.paths[order[match]]
            if model.mixers:
                usable = np.isin(old[: min(length, len(path) - count)], held)
                length = int(np.flatnonzero(usable).max(initial=-1)) + 1
                anchors |= {path[length - 1]: old[length - 1]} if length else {}
                redone.append(path[length:])
            origin[path[:length]] = old[:length]
    # Hidden states are not kept, and the first token is drawn from that of a prompt's last.
    origin[np.concatenate(redone)] = -1
    queries = np.flatnonzero(origin < 0)
    kept = earlier.states if earlier is not None and len(queries) < len(tree) else {}
    if earlier is not None and not kept:
        earlier.states.clear()
    fresh, sources = model.tensor(queries), model.tensor(origin.clip(min=0))
    over_tree = tree_attention(tree, model.device, queries)
    states = {}

    def attention(layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if old := kept.pop(layer.module, None):
            key = old[0].index_select(1, sources).index_copy_(1, fresh, key)
            value = old[1].index_select(1, sources).index_copy_(1, fresh, value)
        # A view would keep the whole output of a fused projection.
        states[layer.module] = key, value = key.contiguous(), value.contiguous()
        return over_tree(layer, query, key, value)

    tokens, positions = model.tensor(tree.tokens[queries]), model.tensor(tree.depths[queries])
    recurrence = None
    if model.mixers:
        before = earlier.recurrent if earlier else {}
        known = {m: {new: one[old] for new, old in anchors.items()} for m, one in before.items()}
        wanted = [*anchors, *(path[-1] for path in tree.paths)]
        recurrence = TreeRecurrence(tree, queries, known, wanted)
    hidden = model.hidden(tokens, positions, attention, recurrence)
    last_hidden = hidden[model.tensor(np.searchsorted(queries, last))]
    found = last_hidden, model.version, len(queries), recurrence.states if recurrence else {}
    return Prefill(prompts, tree.paths, states, *found)
