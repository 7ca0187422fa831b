"""Samples from the model in this process."""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from act.inference import constrained
from act.inference.cuda_graphs import GraphDecoder, Recorder
from act.inference.decoders import Decoder, PlainDecoder, SharedDecoder, ignores_padding
from act.inference.drafts import drafts
from act.inference.kv_cache import EpisodeCache
from act.inference.prefill import Prefill, prefill
from act.inference.protocol import Constraint, Sample, SamplingParams
from act.inference.replies import PartialReply, draw, on_host
from act.models.language_model import LanguageModel
from act.models.memory import memory_advice
from act.models.tree import Tokens, pack

# Looking for finished replies makes the host wait for a GPU, so there it is done less often.
_STEPS_BETWEEN_CHECKS = {"cpu": 1, "cuda": 8}
_PROMPT_TOKENS_PER_BATCH = {"cpu": 16_384, "cuda": 65_536}
_HEAD_ROWS = 128


class LocalSampler:
    """Draws from the plain softmax: a checkpoint's generation defaults play no part.

    The last batch's prompts stay cached until the weights change. In live play every episode
    has a cache of its own instead, so that its next step reads only its new tokens.
    """

    def __init__(self, model: LanguageModel, samples_per_batch: int = 64) -> None:
        self.model = model
        self._rng = torch.Generator(model.device)
        self.samples_per_batch = samples_per_batch
        self.prefilled_tokens = 0
        self._prefill: Prefill | None = None
        self._episodes = EpisodeCache()
        self._recorder = Recorder.of(model)

    @torch.no_grad()
    @memory_advice(
        "sampling", "Lower samples_per_batch (in live play, simulators), or else max_reply_tokens"
    )
    def sample(self, prompts: Sequence[Tokens], sampling: SamplingParams) -> list[list[Sample]]:
        count = sampling.count
        self._rng.manual_seed(sampling.seed)
        if sampling.live and self.model.uses_tree and self.model.share and not self.model.mixers:
            with self.model.precision():
                samples = self._live(prompts, sampling)
            return [samples[at : at + count] for at in range(0, len(samples), count)]
        self._episodes = EpisodeCache()
        size = max(self.samples_per_batch // count, 1) if self._takes_batches else 1
        budget = _PROMPT_TOKENS_PER_BATCH[self.model.device.type]
        groups: dict[int, list[Sample]] = {}
        with self.model.precision():
            for members in pack([[prompt] for prompt in prompts], budget, share=False):
                for start in range(0, len(members), size):
                    batch = members[start : start + size]
                    asked, own = [prompts[i] for i in batch], sampling.of(batch)
                    if own.constraints:
                        samples = self._stepwise(self._logits_of, asked, own)
                    else:
                        samples = self._batch(asked, own)
                    for row, index in enumerate(batch):
                        groups[index] = samples[row * count : (row + 1) * count]
        return [groups[index] for index in range(len(prompts))]

    def free_caches(self) -> None:
        self._prefill, self._episodes = None, EpisodeCache()

    @cached_property
    def _takes_batches(self) -> bool:
        with self.model.precision():
            return self.model.uses_tree or ignores_padding(self.model)

    def _batch(self, prompts: list[Tokens], sampling: SamplingParams) -> list[Sample]:
        model, count = self.model, sampling.count
        replies = [PartialReply() for _ in range(len(prompts) * count)]
        if not model.uses_tree:
            self.prefilled_tokens += len(prompts) * max(map(len, prompts))
            self._decode(PlainDecoder(model, prompts, count), replies, sampling)
        elif count > 1 and model.share:
            self._decode(SharedDecoder(model, self._read_in(prompts), count), replies, sampling)
        else:
            prompts = [prompt for prompt in prompts for _ in range(count)]
            if sampling.temperature == 0 and model.share and not model.mixers:
                self._follow_drafts(prompts, replies, sampling)
            read = self._read_in([(*p, *r.tokens) for p, r in zip(prompts, replies, strict=True)])
            if rows := [row for row, reply in enumerate(replies) if not reply.is_over(sampling)]:
                decoder = SharedDecoder(model, read.of(rows), 1)
                self._decode(decoder, [replies[row] for row in rows], sampling)
        return [reply.sample(model.chat) for reply in replies]

    def _live(self, prompts: Sequence[Tokens], sampling: SamplingParams) -> list[Sample]:
        self._prefill = None
        slots = self._episodes.assign(
            self.model, [p for p in prompts for _ in range(sampling.count)]
        )

        def logits_of(rows: list[int], sequences: list[Tokens], counts: list[int]) -> Tensor:
            own = [slots[row] for row in rows]
            hidden, computed = self._episodes.read(self.model, own, sequences, counts)
            self.prefilled_tokens += computed
            return self.model.head.logits(hidden)

        return self._stepwise(logits_of, prompts, sampling)

    def _logits_of(self, _: list[int], sequences: list[Tokens], counts: list[int]) -> Tensor:
        model, asked = self.model, list(zip(sequences, counts, strict=True))
        if model.uses_tree:
            return model.head.logits(self._read_in(sequences, counts).last_hidden)
        self.prefilled_tokens += sum(map(len, sequences))
        return torch.cat([model.last_logits(one, count) for one, count in asked])

    def _stepwise(
        self, logits_of: constrained.Logits, prompts: Sequence[Tokens], sampling: SamplingParams
    ) -> list[Sample]:
        limits = sampling.constraints or [Constraint()] * len(prompts)
        rows = [row for row in range(len(prompts)) for _ in range(sampling.count)]
        asked = [prompts[row] for row in rows], [limits[row] for row in rows]
        return constrained.decode(logits_of, *asked, sampling, self.model.chat, self._rng)

    def _read_in(self, prompts: list[Tokens], counts: list[int] | None = None) -> Prefill:
        earlier, self._prefill = self._prefill, None
        self._prefill = prefill(self.model, prompts, earlier, counts)
        self.prefilled_tokens += self._prefill.computed_tokens
        return self._prefill

    def _follow_drafts(
        self, prompts: list[Tokens], replies: list[PartialReply], sampling: SamplingParams
    ) -> None:
        """Begins each reply with as much of its draft as the model picks, and one token more."""
        guessed = drafts(prompts, self.model.chat.stop_ids, sampling.max_tokens)
        if not any(guessed):
            return
        places = [(row, n) for row, draft in enumerate(guessed) for n in range(len(draft) + 1)]
        hidden = self._read_in([prompts[row] + guessed[row][:n] for row, n in places]).last_hidden
        logits = map(self.model.head.logits, hidden.split(_HEAD_ROWS))
        picks = [draw(part, 0, self._rng) for part in logits]
        tokens, scores = on_host(*map(torch.cat, zip(*picks, strict=True)))
        for (row, n), token, score in zip(places, tokens, scores, strict=True):
            if tuple(replies[row].tokens) == guessed[row][:n]:
                replies[row].extend([token], [score], sampling, self.model.chat)

    def _decode(
        self, decoder: Decoder, running: list[PartialReply], sampling: SamplingParams
    ) -> None:
        if self._recorder and isinstance(decoder, SharedDecoder):
            decoder = GraphDecoder(decoder, self._recorder, sampling.max_tokens - 1)
        unread: list[tuple[Tensor, Tensor]] = []
        for step in range(1, sampling.max_tokens + 1):
            tokens, scores = draw(decoder.logits, sampling.temperature, self._rng, sampling)
            unread.append((tokens, scores))
            last = step == sampling.max_tokens
            if last or len(unread) == _STEPS_BETWEEN_CHECKS[self.model.device.type]:
                drawn = on_host(*(torch.stack(part, 1) for part in zip(*unread, strict=True)))
                for reply, new, new_scores in zip(running, *drawn, strict=True):
                    reply.extend(new, new_scores, sampling, self.model.chat)
                unread.clear()
                rows = [row for row, reply in enumerate(running) if not reply.is_over(sampling)]
                if not rows:
                    return
                if len(rows) < len(running):
                    running = [running[row] for row in rows]
                    tokens = tokens[self.model.tensor(rows)]
                    decoder.keep(rows)
            decoder.advance(tokens)
