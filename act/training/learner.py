"""Turns weighted examples into optimiser steps."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from act.models.language_model import LanguageModel
from act.models.memory import memory_advice
from act.models.tree import Continuation
from act.training.example import Example

Sums = dict[str, Tensor | float]


class Learner:
    """Owns one model's optimiser. Tokens are scored at `temperature`, which samplers must share.

    `copies` of the trained weights are checkpointed, so a stage makes them as it is built.
    """

    def __init__(
        self,
        model: LanguageModel,
        tokens_per_microbatch: int,
        temperature: float = 1.0,
        weight_decay: float = 0.0,
        max_gradient_norm: float = 1.0,
    ) -> None:
        self.model = model
        self.tokens_per_microbatch = tokens_per_microbatch
        self.temperature = temperature
        self.max_gradient_norm = max_gradient_norm
        self.named = {name: w for name, w in model.module.named_parameters() if w.requires_grad}
        self.weights = list(self.named.values())
        self.optimizer = torch.optim.AdamW(self.weights, weight_decay=weight_decay, fused=True)
        self.copies: dict[str, list[Tensor]] = {}
        self._reference: list[Tensor] = []

    @memory_advice("training", "Lower tokens_per_microbatch, or set checkpoint_activations=true")
    def update(self, examples: Sequence[Example], learning_rate: float) -> dict[str, float]:
        """One step. It is skipped, and says so, if its loss or gradient is not finite."""
        measured = self.accumulate(examples)
        measured["gradient_norm"] = norm = self._grad_norm()
        torch.nn.utils.clip_grads_with_norm_(self.weights, self.max_gradient_norm, norm)
        metrics = {name: float(value) for name, value in measured.items()}
        finite = math.isfinite(metrics["loss"] + metrics["gradient_norm"])
        if finite:
            self.optimizer.param_groups[0]["lr"] = learning_rate
            self.optimizer.step()
        # Even after a skip, so that no cache outlives a step: a resumed run would lack it.
        self.model.version += 1
        self.optimizer.zero_grad()
        return metrics | {"skipped": int(not finite)}

    def accumulate(self, examples: Sequence[Example]) -> Sums:
        """Adds the gradient of the weighted mean loss, however it is split into micro-batches."""
        total_weight = sum(example.weight for example in examples)
        active = [example for example in examples if example.weight and example.continuations]
        sums: Sums = defaultdict(float)
        for part in self._passes(active, total_weight):
            for name, value in part.items():
                sums[name] = sums[name] + value
        measured = {
            "loss": sums["loss"],
            "entropy": sums["entropy"] / (sums["scored_tokens"] or 1),
            "computed_tokens": sums["computed_tokens"],
            "scored_tokens": sums["scored_tokens"],
        }
        if sums["drawn_tokens"]:
            measured["sampler_gap"] = sums["gap"] / sums["drawn_tokens"]
        return measured

    def _passes(self, examples: Sequence[Example], total_weight: float) -> list[Sums]:
        groups = [example.continuations for example in examples]
        return [
            self._backward([examples[i] for i in members], total_weight)
            for members in self.model.microbatches(groups, self.tokens_per_microbatch)
        ]

    def _backward(self, examples: Sequence[Example], total_weight: float) -> Sums:
        scored = self.model.score([c for e in examples for c in e.continuations], self.temperature)
        remaining = iter(scored.logprobs)
        found = [(one, [next(remaining) for _ in one.continuations]) for one in examples]
        loss = torch.stack([e.loss(scores) * e.weight for e, scores in found]).sum() / total_weight
        loss.backward()
        gaps = [
            scores[0].detach() - example.sampler_logprobs
            for example, scores in found
            if example.sampler_logprobs is not None
        ]
        return {
            "loss": loss.detach(),
            "entropy": scored.entropy.sum(),
            "computed_tokens": scored.computed_tokens,
            "scored_tokens": len(scored.entropy),
            "gap": torch.cat(gaps).abs().sum() if gaps else 0,
            "drawn_tokens": sum(map(len, gaps)),
        }

    def _grad_norm(self) -> Tensor:
        return torch.nn.utils.get_total_norm([w.grad for w in self.weights if w.grad is not None])

    def is_finite(self) -> bool:
        return bool(torch.stack([weight.isfinite().all() for weight in self.weights]).all())

    def cost(self, examples: Sequence[Example]) -> int:
        """The `computed_tokens` that an update would report."""
        groups = [one.continuations for one in examples if one.weight and one.continuations]
        return sum(
            self.model.cost([c for i in members for c in groups[i]])
            for members in self.model.microbatches(groups, self.tokens_per_microbatch)
        )

    def score(self, continuations: Sequence[Continuation]) -> list[Tensor]:
        """Token log-probabilities, without gradients."""
        return self.model.score_all(continuations, self.tokens_per_microbatch, self.temperature)

    def fix_reference(self) -> None:
        """Makes the present weights the reference, with any adapter that they include."""
        self._reference = [weight.detach().clone() for weight in self.weights]

    def score_reference(self, continuations: Sequence[Continuation]) -> list[Tensor]:
        """As `score`, under the weights that `fix_reference` kept."""
        self._exchange(self._reference)
        try:
            return self.score(continuations)
        finally:
            self._exchange(self._reference)

    def keep(self, name: str) -> None:
        self.copies[name] = [weight.detach().clone() for weight in self.weights]

    @torch.no_grad()
    def blend(self, name: str, share: float) -> None:
        """Moves a copy `share` of the way to the present weights."""
        for copy, weight in zip(self.copies[name], self.weights, strict=True):
            copy.lerp_(weight, share)

    def swap(self, name: str) -> None:
        """The model and a copy exchange their weights."""
        self._exchange(self.copies[name])
        self.model.version += 1

    @contextmanager
    def using(self, name: str) -> Iterator[None]:
        """Within the block, scores and samples come from a copy."""
        self.swap(name)
        try:
            yield
        finally:
            self.swap(name)

    @torch.no_grad()
    def _exchange(self, others: Sequence[Tensor]) -> None:
        # By value, since FSDP keeps its own view of each weight's memory.
        for weight, other in zip(self.weights, others, strict=True):
            held = weight.clone()
            weight.copy_(other)
            other.copy_(held)
