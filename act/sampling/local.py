"""Samples from the model in this process."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from act.errors import ActError
from act.models.language_model import LanguageModel
from act.models.memory import memory_advice
from act.models.tree import Tokens, pack
from act.sampling.decoders import Decoder, PlainDecoder, SharedDecoder
from act.sampling.prefill import Prefill, prefill
from act.sampling.protocol import Sample, Sampling

# Looking for finished replies makes the host wait for a GPU, so there it is done less often.
_STEPS_BETWEEN_CHECKS = {"cpu": 1, "cuda": 8}
_PROMPT_TOKENS_PER_BATCH = {"cpu": 16_384, "cuda": 65_536}


@dataclass
class _Reply:
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    finished: bool = False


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
                    samples = self._decode(
                        self._start([prompts[i] for i in batch], count), sampling
                    )
                    for row, index in enumerate(batch):
                        groups[index] = samples[row * count : (row + 1) * count]
        return [groups[index] for index in range(len(prompts))]

    def _start(self, prompts: list[Tokens], count: int) -> Decoder:
        if not self.model.uses_tree:
            self.prefilled_tokens += len(prompts[0])
            return PlainDecoder(self.model, prompts[0], count)
        if not self.model.share:
            prompts, count = [prompt for prompt in prompts for _ in range(count)], 1
        earlier, self._prefill = self._prefill, None
        self._prefill = prefill(self.model, prompts, earlier)
        self.prefilled_tokens += self._prefill.computed_tokens
        return SharedDecoder(self.model, self._prefill, count)

    def _decode(self, decoder: Decoder, sampling: Sampling) -> list[Sample]:
        running = replies = [_Reply() for _ in range(len(decoder.logits))]
        unread: list[tuple[Tensor, Tensor]] = []
        for step in range(1, sampling.max_tokens + 1):
            tokens, scores = self._draw(decoder.logits, sampling.temperature)
            unread.append((tokens, scores))
            last = step == sampling.max_tokens
            if last or len(unread) == _STEPS_BETWEEN_CHECKS[self.model.device.type]:
                self._read(unread, running, sampling.stop)
                unread.clear()
                rows = [row for row, reply in enumerate(running) if not reply.finished]
                if last or not rows:
                    break
                if len(rows) < len(running):
                    running = [running[row] for row in rows]
                    tokens = tokens[self.model.tensor(rows)]
                    decoder.keep(rows)
            decoder.advance(tokens)
        decode = self.model.chat.decode
        return [
            Sample(decode(r.tokens), tuple(r.tokens), tuple(r.logprobs), truncated=not r.finished)
            for r in replies
        ]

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

    def _read(
        self, steps: list[tuple[Tensor, Tensor]], running: list[_Reply], stop: str | None
    ) -> None:
        chat = self.model.chat
        tokens, scores = (torch.stack(part, 1).cpu() for part in zip(*steps, strict=True))
        if scores.isnan().any():
            raise ActError("The model's logits are not finite. If it was trained, it has diverged.")
        for reply, new, new_scores in zip(running, tokens.tolist(), scores.tolist(), strict=True):
            for token, score in zip(new, new_scores, strict=True):
                reply.tokens.append(token)
                reply.logprobs.append(score)
                reply.finished = token in chat.stop_ids or (
                    stop is not None and stop in chat.decode(reply.tokens[-len(stop) :])
                )
                if reply.finished:
                    break
