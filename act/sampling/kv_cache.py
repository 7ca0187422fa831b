"""A KV cache for each running episode, so that live play computes each token once."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from act.models.attention import QUERIES_PER_BLOCK, Layer, additive, attend
from act.models.language_model import LanguageModel
from act.models.tree import Tokens, common_prefix

_TOKENS_PER_PASS = {"cpu": 1024, "cuda": 16_384}
_SPARE_TOKENS = 128


@dataclass(eq=False)
class Slot:
    """One sequence's tokens. A layer's states are (heads, room, key size + value size)."""

    tokens: Tokens = ()
    states: dict[torch.nn.Module, Tensor] = field(default_factory=dict)

    def copy_from(self, other: "Slot") -> None:
        self.tokens = other.tokens
        self.states = {module: states.clone() for module, states in other.states.items()}

    def write(self, module: torch.nn.Module, start: int, new: Tensor) -> Tensor:
        """Stores the states of the tokens from `start` on, and returns all up to their end."""
        stop, states = start + new.shape[1], self.states.get(module)
        if states is None or states.shape[1] < stop:
            room = len(self.tokens) + max(len(self.tokens) // 8, _SPARE_TOKENS)
            grown = self.states[module] = new.new_empty(len(new), room, new.shape[2])
            if states is not None:
                grown[:, :start] = states[:, :start]
            states = grown
        states[:, start:stop] = new
        return states[:, :stop]


@dataclass
class _Span:
    """Tokens of one slot that attend together."""

    slot: Slot
    start: int
    stop: int
    masks: dict[tuple[int | None, int], Tensor] = field(default_factory=dict)

    def __len__(self) -> int:
        return self.stop - self.start

    def attend(self, layer: Layer, query: Tensor, new: Tensor) -> Tensor:
        states = self.slot.write(layer.module, self.start, new)[None]
        keys, values = states.tensor_split([query.shape[2]], -1)
        # The heads that share keys are laid along the query axis.
        sharing = len(query) // keys.shape[1]
        if (layer.window, sharing) not in self.masks:
            columns = torch.arange(self.stop, device=query.device)
            distance = columns[self.start :, None] - columns
            visible = (distance >= 0) & (distance < (layer.window or self.stop))
            self.masks[layer.window, sharing] = additive(visible.repeat(sharing, 1), new.dtype)
        queries = query.reshape(1, keys.shape[1], sharing * len(self), -1)
        output = attend(layer, queries, keys, values, self.masks[layer.window, sharing])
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
        self, model: LanguageModel, slots: Sequence[Slot], sequences: Sequence[Tokens]
    ) -> tuple[Tensor, int]:
        """Each sequence's last hidden state, and the number of tokens that had to be computed."""
        first: dict[Tokens, Slot] = {}
        spans, block = [], QUERIES_PER_BLOCK[model.device.type]
        for slot, sequence in zip(slots, sequences, strict=True):
            if first.setdefault(sequence, slot) is slot:
                # Hidden states are not kept, so the last token is read even if it is known.
                known = min(common_prefix(slot.tokens, sequence), len(sequence) - 1)
                starts = range(known, len(sequence), block)
                spans += [_Span(slot, at, min(at + block, len(sequence))) for at in starts]
                slot.tokens = sequence
        computed, last = sum(map(len, spans)), {}
        # Until every pass has run, the slots claim tokens whose states they lack.
        version, self._version = self._version, -1
        while spans:
            size = count = 0
            while count < len(spans) and size < _TOKENS_PER_PASS[model.device.type]:
                size, count = size + len(spans[count]), count + 1
            batch, spans = spans[:count], spans[count:]
            for span, hidden in zip(batch, _forward(model, batch), strict=True):
                last[span.slot] = hidden
        self._version = version
        for slot, sequence in zip(slots, sequences, strict=True):
            if first[sequence] is not slot:
                slot.copy_from(first[sequence])
        return torch.stack([last[first[sequence]] for sequence in sequences]), computed


def _forward(model: LanguageModel, spans: Sequence[_Span]) -> Tensor:
    """The hidden state at the end of each span."""
    sizes = [len(span) for span in spans]

    def attention(layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        parts = zip(query.split(sizes, 1), torch.cat([key, value], -1).split(sizes, 1), strict=True)
        outputs = [span.attend(layer, *part) for span, part in zip(spans, parts, strict=True)]
        return torch.cat(outputs, 1).transpose(0, 1).contiguous()

    tokens = [token for span in spans for token in span.slot.tokens[span.start : span.stop]]
    positions = [place for span in spans for place in range(span.start, span.stop)]
    hidden = model.hidden(model.tensor(tokens), model.tensor(positions), attention)
    return hidden[model.tensor(sizes).cumsum(0) - 1]
