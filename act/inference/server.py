"""Samples from a vLLM server by token ids, publishing each new adapter to it.

The protocol is that of vLLM 0.35.0.
"""

import hashlib
import random
import shutil
import uuid
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
from pydantic import BaseModel, FiniteFloat, NonNegativeInt

from act.config.settings import RequestSettings
from act.errors import ActError, InputError
from act.inference.client import Client, RefusedError
from act.inference.protocol import Sample, SamplingParams
from act.models.language_model import LanguageModel
from act.models.tree import Continuation, Tokens

# Left out, these would come from the checkpoint's generation defaults.
_PLAIN_SOFTMAX = {
    "top_p": 1.0,
    "top_k": 0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "frequency_penalty": 0.0,
    "presence_penalty": 0.0,
}
# Mean difference in log-probability that bfloat16 and other kernels cannot explain.
_LARGEST_GAP = 0.25


class _Logprobs(BaseModel):
    token_logprobs: list[FiniteFloat]


class _Choice(BaseModel):
    token_ids: list[NonNegativeInt]
    logprobs: _Logprobs
    finish_reason: Literal["stop", "length"]


class _Completion(BaseModel):
    choices: list[_Choice]


class _Card(BaseModel):
    id: str


class _Cards(BaseModel):
    data: list[_Card]


class ServerSampler:
    """`folder` holds the published adapter, and the server must see it under the same path.

    Each adapter gets a new name and path, so that the server's prefix cache is never stale.
    """

    def __init__(
        self, model: LanguageModel, url: str, folder: Path, settings: RequestSettings, tokens: int
    ) -> None:
        self._model, self._folder, self._tokens_per_microbatch = model, folder.resolve(), tokens
        base = url.rstrip("/").removesuffix("/v1") + "/v1"
        self._client = Client(base, "VLLM_API_KEY", settings)
        self._prefix = f"act-{hashlib.sha256(bytes(self._folder)).hexdigest()[:8]}-"
        self._name, self._version, self._compared = "", -1, False

    def close(self) -> None:
        # If the server has gone, so has the adapter.
        with suppress(ActError):
            if self._name:
                self._unload_all_but(None)
        self._client.close()
        shutil.rmtree(self._folder, ignore_errors=True)

    def sample(self, prompts: Sequence[Tokens], sampling: SamplingParams) -> list[list[Sample]]:
        assert not sampling.constraints, "constrained decoding needs the logits"
        if self._version != self._model.version:
            self.publish()
        # vLLM seeds a prompt's samples with consecutive numbers, so these must lie far apart.
        seeds = random.Random(sampling.seed)
        bodies = [self._body(prompt, sampling, seeds.getrandbits(62)) for prompt in prompts]
        read = partial(self._read, sampling)
        groups = self._client.each(lambda b: self._client.ask("/completions", b, read), bodies)
        if groups and sampling.temperature and not self._compared:
            self._require_same_model(prompts[0], groups[0], sampling.temperature)
        return groups

    def publish(self) -> None:
        name = self._prefix + uuid.uuid4().hex[:12]
        self._model.save_weights(self._folder / name)
        # `load_inplace` lets a request be repeated after a timeout.
        body = {"lora_name": name, "lora_path": str(self._folder / name), "load_inplace": True}
        try:
            self._client.ask("/load_lora_adapter", body, str)
        except RefusedError as error:
            if error.status in (401, 429):
                raise
            raise InputError(
                f"{error} Training needs vLLM, started with VLLM_ALLOW_RUNTIME_LORA_UPDATING=True, "
                f"--enable-lora and a large enough --max-lora-rank, where it can read "
                f"{self._folder}. An endpoint that only gives text cannot serve."
            ) from None
        # A new adapter changes nothing, so the first comparison cannot tell if it is applied.
        self._name, self._version, self._compared = name, self._model.version, False
        self._unload_all_but(name)

    def _unload_all_but(self, kept: str | None) -> None:
        """Also those that a killed attempt at this run left behind."""
        for card in self._client.ask("/models", None, _Cards.model_validate_json).data:
            if card.id.startswith(self._prefix) and card.id != kept:
                # A repeated request finds the adapter gone.
                with suppress(RefusedError):
                    self._client.ask("/unload_lora_adapter", {"lora_name": card.id}, str)
        for path in self._folder.glob("act-*"):
            if path.name != kept:
                shutil.rmtree(path)

    def _body(self, prompt: Tokens, sampling: SamplingParams, seed: int) -> dict[str, Any]:
        return {
            "model": self._name,
            "prompt": list(prompt),
            "n": sampling.count,
            "max_tokens": sampling.max_tokens,
            "temperature": sampling.temperature,
            "seed": seed,
            "stop": [sampling.stop] if sampling.stop else [],
            "stop_token_ids": sorted(self._model.chat.stop_ids),
            "logprobs": 0,
            "return_token_ids": True,
            **_PLAIN_SOFTMAX,
        }

    def _read(self, sampling: SamplingParams, text: str) -> list[Sample]:
        choices = _Completion.model_validate_json(text).choices
        if len(choices) != sampling.count:
            raise ValueError(f"{len(choices)} replies, where {sampling.count} were asked for")
        samples = []
        for choice in choices:
            tokens, scores = tuple(choice.token_ids), tuple(choice.logprobs.token_logprobs)
            if not 0 < len(tokens) == len(scores) <= sampling.max_tokens:
                raise ValueError(f"a reply of {len(tokens)} ids and {len(scores)} probabilities")
            if max(tokens) >= self._model.config.vocab_size:
                raise ValueError(f"the id {max(tokens)} is beyond the model's vocabulary")
            truncated = choice.finish_reason == "length"
            samples.append(Sample(self._model.chat.decode(tokens), tokens, scores, truncated))
        return samples

    def _require_same_model(self, prompt: Tokens, group: list[Sample], temperature: float) -> None:
        replies = [Continuation(prompt, sample.tokens) for sample in group]
        own = torch.cat(self._model.score_all(replies, self._tokens_per_microbatch, temperature))
        theirs = torch.tensor([score for sample in group for score in sample.logprobs])
        gap = float((own.cpu() - theirs).abs().mean())
        if gap > _LARGEST_GAP:
            raise InputError(
                f"The log-probabilities of {self._client.url} differ from the model's by {gap:.2f} "
                "a token. Serve the run's base model, with --logprobs-mode processed_logprobs. "
                "If it is so served, it ignores the adapter: train without `server`."
            )
        self._compared = True
