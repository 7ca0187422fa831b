"""A KV cache for each running episode, so that live play computes each token once."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from act.models import matmul_attention
from act.models.attention import QUERIES_PER_BLOCK, Layer, additive, attend
from act.models.language_model import LanguageModel
from act.models.tree import Tokens, common_prefix

_TOKENS_PER_PASS = {"cpu": 1024, "cuda": 16_384}
_SPARE_TOKENS = 64
_SHORTEST_OPENING = 64


@dataclass(eq=False)
class Slot:
    """One sequence's tokens. A layer's keys and values are (heads, `room`, head size)."""

    tokens: Tokens = ()
    room: int = 0
    states: dict[torch.nn.Module, tuple[Tensor, Tensor]] = field(default_factory=dict)

    def hold(self, tokens: Tokens) -> None:
        """Makes room for `tokens`, and gives back most of what a longer episode had taken."""
        self.tokens, spare = tokens, max(len(tokens) // 16, _SPARE_TOKENS)
        if not len(tokens) <= self.room <= len(tokens) + 3 * spare:
            self.room = (len(tokens) // spare + 2) * spare

    def copy_from(self, other: "Slot") -> None:
        self.tokens, self.room = other.tokens, other.room
        self.states = {module: (k.clone(), v.clone()) for module, (k, v) in other.states.items()}

    def write(self, layer: Layer, start: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Stores the states of the tokens from `start` on, and returns the layer's whole room."""
        old = self.states.get(layer.module)
        if old is None or old[0].shape[1] != self.room:
            keys, values = (
                new.new_zeros(len(new), self.room, new.shape[2]) for new in (key, value)
            )
            if _by_matmuls(layer, key):
                keys = keys.view(len(key), -1, self.room).mT
            if old is not None:
                keys[:, :start], values[:, :start] = old[0][:, :start], old[1][:, :start]
            self.states[layer.module] = keys, values
        keys, values = self.states[layer.module]
        stop = start + key.shape[1]
        keys[:, start:stop], values[:, start:stop] = key, value
        return keys, values


def _by_matmuls(layer: Layer, states: Tensor) -> bool:
    """Such matmuls are twice as fast on a whole room, with its keys stored transposed."""
    return layer.softcap is None and not layer.has_sinks and matmul_attention.is_fast_for(states)


@dataclass
class _Span:
    """Tokens of one slot that attend together. Hidden states are wanted from `wanted_from` on."""

    slot: Slot
    start: int
    stop: int
    wanted_from: int
    masks: dict[tuple[int | None, int], Tensor] = field(default_factory=dict)

    def __len__(self) -> int:
        return self.stop - self.start

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        keys, values = self.slot.write(layer, self.start, key, value)
        by_matmuls = _by_matmuls(layer, key)
        width = self.slot.room if by_matmuls and 2 * self.stop > self.slot.room else self.stop
        keys, values = keys[:, :width], values[:, :width]
        # The heads that share keys are laid along the query axis.
        sharing = len(query) // len(key)
        if (layer.window, sharing) not in self.masks:
            columns = torch.arange(width, device=query.device)
            distance = columns[self.start : self.stop, None] - columns
            visible = (distance >= 0) & (distance < (layer.window or self.stop))
            self.masks[layer.window, sharing] = additive(visible.repeat(sharing, 1), value.dtype)
        mask = self.masks[layer.window, sharing]
        queries = query.reshape(len(key), sharing * len(self), -1)
        if by_matmuls:
            output = matmul_attention.weights(queries, keys, mask, layer.scale) @ values
        else:
            output = attend(layer, queries[None], keys[None], values[None], mask)
        return output.reshape(len(query), len(self), -1)


class EpisodeCache:
    """Recognises an episode by its tokens: its next prompt goes on from what its slot holds."""

    def __init__(self) -> None:
        self.slots: list[Slot] = []
        self._version = -1

    def assign(self, model: LanguageModel, prompts: Sequence[Tokens]) -> list[Slot]:
        """A slot for the prompt of every running episode. The slots of ended ones are freed.

        A new episode takes over an ended one's slot, with the opening tokens that they share.
        """
        held = self.slots if self._version == model.version else []
        matches = [
            (common_prefix(slot.tokens, prompt), row, index)
            for row, prompt in enumerate(prompts)
            for index, slot in enumerate(held)
        ]
        found: dict[int, Slot] = {}
        taken = set()
        for _, row, index in sorted(matches, key=lambda match: -match[0]):
            if row not in found and index not in taken:
                found[row] = held[index]
                taken.add(index)
        self.slots = [found.get(row) or Slot() for row in range(len(prompts))]
        self._version = model.version
        return self.slots

    def read(
        self,
        model: LanguageModel,
        slots: Sequence[Slot],
        sequences: Sequence[Tokens],
        counts: Sequence[int],
    ) -> tuple[Tensor, int]:
        """The hidden states of each sequence's last `count` tokens, and the tokens computed."""
        asked = list(zip(sequences, counts, strict=True))
        shared = self._share_opening(model, slots, [one[: len(one) - n] for one, n in asked])
        first: dict[tuple[Tokens, int], Slot] = {}
        spans, block = [], QUERIES_PER_BLOCK[model.device.type]
        for slot, (sequence, count) in zip(slots, asked, strict=True):
            if first.setdefault((sequence, count), slot) is slot:
                # Hidden states are not kept, so those tokens are read even if they are known.
                end = len(sequence)
                starts = range(min(common_prefix(slot.tokens, sequence), end - count), end, block)
                spans += [_Span(slot, at, min(at + block, end), end - count) for at in starts]
                slot.hold(sequence)
        computed, found = sum(map(len, spans)), defaultdict(list)
        # Until every pass has run, the slots claim tokens whose states they lack.
        version, self._version = self._version, -1
        while spans:
            size = taken = 0
            while taken < len(spans) and size < _TOKENS_PER_PASS[model.device.type]:
                size, taken = size + len(spans[taken]), taken + 1
            batch, spans = spans[:taken], spans[taken:]
            for span, hidden in zip(batch, _forward(model, batch), strict=True):
                found[span.slot].append(hidden[max(span.wanted_from - span.start, 0) :].clone())
        self._version = version
        for slot, key in zip(slots, asked, strict=True):
            if first[key] is not slot:
                slot.copy_from(first[key])
        return torch.cat([part for key in asked for part in found[first[key]]]), shared + computed

    def _share_opening(
        self, model: LanguageModel, slots: Sequence[Slot], sequences: Sequence[Tokens]
    ) -> int:
        """New episodes read their system prompt and tools once between them. Returns the cost."""
        new = [(slot, one) for slot, one in zip(slots, sequences, strict=True) if not slot.tokens]
        texts = [one for _, one in new]
        length = common_prefix(min(texts), max(texts)) if len(set(texts)) > 1 else 0
        if length < _SHORTEST_OPENING:
            return 0
        (first, text), *others = new
        _, computed = self.read(model, [first], [text[:length]], [1])
        for slot, _ in others:
            slot.copy_from(first)
        return computed


def _forward(model: LanguageModel, spans: Sequence[_Span]) -> Sequence[Tensor]:
    """The hidden states of each span."""
    sizes = [len(span) for span in spans]

    def attention(layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        parts = zip(*(states.split(sizes, 1) for states in (query, key, value)), strict=True)
        outputs = [span.attend(layer, *part) for span, part in zip(spans, parts, strict=True)]
        return torch.cat(outputs, 1).transpose(0, 1).contiguous()

    tokens = [token for span in spans for token in span.slot.tokens[span.start : span.stop]]
    positions = [place for span in spans for place in range(span.start, span.stop)]
    return model.hidden(model.tensor(tokens), model.tensor(positions), attention).split(sizes)
