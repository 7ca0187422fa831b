"""Samples from the model in this process."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from act.errors import ActError
from act.models.language_model import LanguageModel
from act.models.memory import memory_advice
from act.models.tree import Tokens, pack
from act.sampling.decoders import Decoder, PlainDecoder, SharedDecoder
from act.sampling.drafts import drafts
from act.sampling.prefill import Prefill, prefill
from act.sampling.protocol import Sample, Sampling

# Looking for finished replies makes the host wait for a GPU, so there it is done less often.
_STEPS_BETWEEN_CHECKS = {"cpu": 1, "cuda": 8}
_PROMPT_TOKENS_PER_BATCH = {"cpu": 16_384, "cuda": 65_536}
_HEAD_ROWS = 128


@dataclass
class _Reply:
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    finished: bool = False

    def is_over(self, sampling: Sampling) -> bool:
        return self.finished or len(self.tokens) == sampling.max_tokens


class LocalSampler:
    """Draws from the plain softmax: a checkpoint's generation defaults play no part.

    The last batch's prompts stay cached until the weights change, so an agent's next step reads
    only its new tokens.
    """

    def __init__(self, model: LanguageModel, samples_per_batch: int = 64) -> None:
        self.model = model
        self._generator = torch.Generator(model.device)
        self.samples_per_batch = samples_per_batch
        self.prefilled_tokens = 0
        self._prefill: Prefill | None = None

    @torch.no_grad()
    @memory_advice("sampling", "Lower samples_per_batch, or else max_reply_tokens")
    def sample(self, prompts: Sequence[Tokens], sampling: Sampling) -> list[list[Sample]]:
        count = sampling.count
        self._generator.manual_seed(sampling.seed)
        size = max(self.samples_per_batch // count, 1) if self.model.uses_tree else 1
        budget = _PROMPT_TOKENS_PER_BATCH[self.model.device.type]
        groups: dict[int, list[Sample]] = {}
        with self.model.precision():
            for members in pack([[prompt] for prompt in prompts], budget, share=False):
                for start in range(0, len(members), size):
                    batch = members[start : start + size]
                    samples = self._batch([prompts[i] for i in batch], sampling)
                    for row, index in enumerate(batch):
                        groups[index] = samples[row * count : (row + 1) * count]
        return [groups[index] for index in range(len(prompts))]

    def _batch(self, prompts: list[Tokens], sampling: Sampling) -> list[Sample]:
        model, count = self.model, sampling.count
        replies = [_Reply() for _ in range(len(prompts) * count)]
        if not model.uses_tree:
            self.prefilled_tokens += len(prompts[0])
            self._decode(PlainDecoder(model, prompts[0], count), replies, sampling)
        elif count > 1 and model.share:
            self._decode(SharedDecoder(model, self._read_in(prompts), count), replies, sampling)
        else:
            prompts = [prompt for prompt in prompts for _ in range(count)]
            if sampling.temperature == 0 and model.share:
                self._follow_drafts(prompts, replies, sampling)
            read = self._read_in([(*p, *r.tokens) for p, r in zip(prompts, replies, strict=True)])
            if rows := [row for row, reply in enumerate(replies) if not reply.is_over(sampling)]:
                decoder = SharedDecoder(model, read.of(rows), 1)
                self._decode(decoder, [replies[row] for row in rows], sampling)
        decode = model.chat.decode
        return [
            Sample(decode(r.tokens), tuple(r.tokens), tuple(r.logprobs), truncated=not r.finished)
            for r in replies
        ]

    def _read_in(self, prompts: list[Tokens]) -> Prefill:
        earlier, self._prefill = self._prefill, None
        self._prefill = prefill(self.model, prompts, earlier)
        self.prefilled_tokens += self._prefill.computed_tokens
        return self._prefill

    def _follow_drafts(
        self, prompts: list[Tokens], replies: list[_Reply], sampling: Sampling
    ) -> None:
        """Begins each reply with as much of its draft as the model picks, and one token more."""
        guessed = drafts(prompts, self.model.chat.stop_ids, sampling.max_tokens)
        if not any(guessed):
            return
        places = [(row, n) for row, draft in enumerate(guessed) for n in range(len(draft) + 1)]
        hidden = self._read_in([prompts[row] + guessed[row][:n] for row, n in places]).last_hidden
        picks = [self._draw(self.model.head.logits(part), 0) for part in hidden.split(_HEAD_ROWS)]
        tokens, scores = _on_host(*map(torch.cat, zip(*picks, strict=True)))
        for (row, n), token, score in zip(places, tokens, scores, strict=True):
            if tuple(replies[row].tokens) == guessed[row][:n]:
                self._extend(replies[row], [token], [score], sampling)

    def _decode(self, decoder: Decoder, running: list[_Reply], sampling: Sampling) -> None:
        unread: list[tuple[Tensor, Tensor]] = []
        for step in range(1, sampling.max_tokens + 1):
            tokens, scores = self._draw(decoder.logits, sampling.temperature)
            unread.append((tokens, scores))
            last = step == sampling.max_tokens
            if last or len(unread) == _STEPS_BETWEEN_CHECKS[self.model.device.type]:
                drawn = _on_host(*(torch.stack(part, 1) for part in zip(*unread, strict=True)))
                for reply, new, new_scores in zip(running, *drawn, strict=True):
                    self._extend(reply, new, new_scores, sampling)
                unread.clear()
                rows = [row for row, reply in enumerate(running) if not reply.is_over(sampling)]
                if not rows:
                    return
                if len(rows) < len(running):
                    running = [running[row] for row in rows]
                    tokens = tokens[self.model.tensor(rows)]
                    decoder.keep(rows)
            decoder.advance(tokens)

    def _draw(self, logits: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
        scores = (logits if temperature in (0, 1) else logits / temperature).log_softmax(-1)
        if temperature == 0:
            tokens = scores.argmax(-1, keepdim=True)
        else:
            # One uniform number a row, where `multinomial` draws one for each word.
            mass = scores.exp().cumsum(-1, dtype=torch.float64)
            point = torch.rand(
                len(mass), 1, generator=self._generator, device=mass.device, dtype=mass.dtype
            )
            tokens = torch.searchsorted(mass, point * mass[:, -1:], right=True)
            tokens.clamp_(max=mass.shape[1] - 1)
        return tokens[:, 0], scores.gather(1, tokens)[:, 0]

    def _extend(
        self, reply: _Reply, tokens: list[int], scores: list[float], sampling: Sampling
    ) -> None:
        chat, stop = self.model.chat, sampling.stop
        for token, score in zip(tokens, scores, strict=True):
            if reply.is_over(sampling):
                return
            reply.tokens.append(token)
            reply.logprobs.append(score)
            reply.finished = token in chat.stop_ids or (
                stop is not None and stop in chat.decode(reply.tokens[-len(stop) :])
            )


def _on_host(tokens: Tensor, scores: Tensor) -> tuple[list[Any], list[Any]]:
    scores = scores.cpu()
    if scores.isnan().any():
        raise ActError("The model's logits are not finite. If it was trained, it has diverged.")
    return tokens.tolist(), scores.tolist()
