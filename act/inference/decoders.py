"""Extends replies one token at a time. Rows are the samples still running, prompt by prompt."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from act.inference.prefill import Prefill
from act.models.attention import Layer, additive, attend
from act.models.language_model import LanguageModel
from act.models.probe import TOLERANCE
from act.models.recurrence import State, advance
from act.models.tree import Tokens

_FIRST_STEPS, _STEPS_PER_GROWTH = 24, 64
# A static cache is read whole at each step, and growing it takes a new CUDA graph.
_FIRST_STATIC_STEPS = 128


class Decoder(Protocol):
    logits: Tensor
    """(rows, vocabulary), for each row's next token."""

    def advance(self, tokens: Tensor) -> None:
        """Appends one token to each row."""

    def keep(self, rows: Sequence[int]) -> None:
        """Retires the other rows. `logits` is stale until the next `advance`."""


class SharedDecoder:
    """Holds a prompt's keys once for all its samples.

    A layer's keys are (prompts, heads, columns, size): first the prompt, padded to the longest,
    then for each step one column a sample. One attention call serves all rows and reads each key
    once; a mask hides the other samples' columns.

    `advance` reads only the columns in use. `reserve` and `step` read them all, with the number of
    the step kept on the device, so that shapes and addresses stay as a CUDA graph needs them.
    """

    def __init__(self, model: LanguageModel, prefill: Prefill, count: int) -> None:
        self.model, self._count = model, count
        lengths = [len(path) for path in prefill.paths]
        # Fused attention copies a mask whose rows are not aligned.
        self._width = max(lengths) + -max(lengths) % 8
        self._room = _FIRST_STEPS
        columns = self._width + _FIRST_STEPS * count
        nodes = model.tensor([np.pad(path, (0, columns - len(path))) for path in prefill.paths])
        self._states = {
            module: [_by_path(states, nodes) for states in pair]
            for module, pair in prefill.states.items()
        }
        self._lengths = model.tensor(lengths)
        self._slots = np.arange(len(lengths) * count)
        self._slot_index = model.tensor(self._slots)
        ends = [path[-1] for path in prefill.paths for _ in range(count)]
        self._recurrent = {
            mixer: State.joined([states[node] for node in ends])
            for mixer, states in prefill.recurrent.items()
        }
        self._steps = 0
        self._step = model.tensor([0])
        self._columns = self._width
        self._fresh: Tensor
        self._masks: dict[tuple[int | None, int], Tensor] = {}
        self.logits = model.head.logits(prefill.last_hidden).repeat_interleave(count, 0)

    def advance(self, tokens: Tensor) -> None:
        self._steps += 1
        if self._steps > self._room:
            self._grow(_STEPS_PER_GROWTH)
        self._columns = self._width + self._steps * self._count
        self.step(tokens)

    def reserve(self, steps_left: int) -> bool:
        """Makes room for one `step` or more, and says whether that moved the keys."""
        self._steps += 1
        wanted = self._steps - 1 + min(steps_left, max(self._steps, _FIRST_STATIC_STEPS))
        if moved := self._steps in (1, self._room + 1) and wanted > self._room:
            self._grow(wanted - self._room)
        self._columns = self._width + self._room * self._count
        return moved

    def _grow(self, steps: int) -> None:
        self._room += steps
        for pair in self._states.values():
            pair[:] = (torch.nn.functional.pad(one, (0, 0, 0, steps * self._count)) for one in pair)

    def step(self, tokens: Tensor) -> None:
        positions = self._lengths[self._slot_index // self._count] + self._step
        first = self._width + self._step * self._count
        self._fresh = first + torch.arange(self._count, device=tokens.device)
        self._masks.clear()
        hidden = self.model.hidden(tokens, positions, self._attend, self._recur)
        self.logits = self.model.head.logits(hidden)
        self._step += 1

    def keep(self, rows: Sequence[int]) -> None:
        self._slots = self._slots[list(rows)]
        for mixer, state in self._recurrent.items():
            self._recurrent[mixer] = state.of(self.model.tensor(rows))
        prompts, renumbered = np.unique(self._slots // self._count, return_inverse=True)
        # Dropping prompts copies the keys of the others, so it waits until that halves the work.
        if 2 * len(prompts) <= len(self._lengths):
            index = self.model.tensor(prompts)
            self._lengths = self._lengths[index]
            for pair in self._states.values():
                pair[:] = (states[index] for states in pair)
            self._slots = renumbered * self._count + self._slots % self._count
        self._slot_index = self.model.tensor(self._slots)

    def _recur(self, mixer: torch.nn.Module, hidden: Tensor) -> Tensor:
        return advance(mixer, hidden[:, None], self._recurrent[mixer])[:, 0]

    def _attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        used, pair = self._columns, self._states[layer.module]
        for states, new in zip(pair, (key, value), strict=True):
            states.index_copy_(2, self._fresh, self._by_prompt(new))
        # The heads that share keys are laid along the query axis.
        sharing = len(query) // len(key)
        queries = self._by_prompt(query)
        prompts, heads = queries.shape[:2]
        queries = queries.reshape(prompts, len(key), sharing * self._count, -1)
        if (layer.window, sharing) not in self._masks:
            mask = additive(self._visible(layer.window), value.dtype)
            self._masks[layer.window, sharing] = mask.repeat(1, sharing, 1)[:, None]
        mask = self._masks[layer.window, sharing]
        output = attend(layer, queries, pair[0][:, :, :used], pair[1][:, :, :used], mask)
        output = output.reshape(prompts, heads, self._count, -1).transpose(1, 2).flatten(0, 1)
        return output if len(output) == len(self._slots) else output[self._slot_index]

    def _by_prompt(self, rows: Tensor) -> Tensor:
        """(heads, rows, size) as (prompts, heads, samples, size), with zeros for retired rows."""
        slots = len(self._lengths) * self._count
        if len(self._slots) < slots:
            padded = rows.new_zeros(len(rows), slots, rows.shape[2])
            rows = padded.index_copy_(1, self._slot_index, rows)
        return rows.unflatten(1, (-1, self._count)).transpose(0, 1)

    def _visible(self, window: int | None) -> Tensor:
        """(prompts, samples, columns)"""
        device, count = self._lengths.device, self._count
        lengths = self._lengths[:, None, None]
        column = torch.arange(self._columns, device=device)
        added = column - self._width
        own = added % count == torch.arange(count, device=device)[:, None]
        visible = torch.where(added < 0, column < lengths, own & (added // count <= self._step))
        if window is not None:
            position = torch.where(added < 0, column, lengths + added // count)
            visible &= lengths + self._step - position < window
        return visible


def _by_path(states: Tensor, nodes: Tensor) -> Tensor:
    """(heads, nodes, size) as (prompts, heads, columns, size), in one copy of whole rows."""
    heads = torch.arange(len(states), device=nodes.device)[:, None] * states.shape[1]
    rows = nodes[:, None] + heads
    return states.flatten(0, 1).index_select(0, rows.flatten()).unflatten(0, rows.shape)


class PlainDecoder:
    """Through the model's own forward and cache, with prompts padded on the left."""

    def __init__(self, model: LanguageModel, prompts: Sequence[Tokens], count: int) -> None:
        self._model = model
        names = ("cache", "cache_params", "past_key_values")
        self._cache_name = next(name for name in names if name in model.forward_arguments)
        self._cache: Any = None
        width = max(map(len, prompts))
        self._is_padded = any(len(prompt) < width for prompt in prompts)
        self._mask = model.tensor([np.arange(width) >= width - len(prompt) for prompt in prompts])
        self.logits: Tensor
        self._forward(model.tensor([(0,) * (width - len(one)) + one for one in prompts]))
        self.keep([row for row in range(len(prompts)) for _ in range(count)])
        self.logits = self.logits.repeat_interleave(count, 0)

    def advance(self, tokens: Tensor) -> None:
        self._mask = torch.nn.functional.pad(self._mask, (0, 1), value=1)
        self._forward(tokens[:, None])

    def keep(self, rows: Sequence[int]) -> None:
        index = self._model.tensor(rows)
        self._cache.reorder_cache(index)
        self._mask = self._mask[index]

    def _forward(self, tokens: Tensor) -> None:
        positions = (self._mask.cumsum(1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
        optional = {"logits_to_keep": 1, "position_ids": positions}
        # A model without attention needs the mask only while it reads the padding.
        masks = (
            self._cache is None or len(self._model.mixers) < self._model.config.num_hidden_layers
        )
        optional |= {"attention_mask": self._mask} if self._is_padded and masks else {}
        options = {k: v for k, v in optional.items() if k in self._model.forward_arguments}
        output = self._model.causal_lm(
            input_ids=tokens, use_cache=True, **{self._cache_name: self._cache}, **options
        )
        self._cache = output[self._cache_name]
        self.logits = output.logits[:, -1].float()


def ignores_padding(model: LanguageModel) -> bool:
    """Some recurrent models read their padding, whatever the mask says."""
    short, scores = (3, 4), []
    for prompts in ([short], [short, (*short, 5, 6, 7, 8, 9)]):
        decoder = PlainDecoder(model, prompts, 1)
        try:
            decoder.advance(model.tensor([5] * len(prompts)))
        except RuntimeError:
            return False
        scores.append(decoder.logits[0].log_softmax(-1))
    return bool((scores[0] - scores[1]).abs().mean() <= TOLERANCE[model.dtype])
