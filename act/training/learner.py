"""Turns weighted examples into optimiser steps."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from act.models.language_model import LanguageModel
from act.models.tree import Continuation
from act.training.example import Example


class Learner:
    """Owns one model's optimiser. Tokens are scored at `temperature`, which samplers must share."""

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
        self.weights = model.trainable()
        self.optimiser = torch.optim.AdamW(self.weights, weight_decay=weight_decay, fused=True)
        self._reference: list[Tensor] = []

    def update(self, examples: Sequence[Example], learning_rate: float) -> dict[str, float]:
        """One step. It is skipped, and says so, if its loss or gradient is not finite."""
        measured = self.accumulate(examples)
        measured["gradient_norm"] = torch.nn.utils.clip_grad_norm_(
            self.weights, self.max_gradient_norm
        )
        metrics = {name: float(value) for name, value in measured.items()}
        finite = math.isfinite(metrics["loss"] + metrics["gradient_norm"])
        if finite:
            self.optimiser.param_groups[0]["lr"] = learning_rate
            self.optimiser.step()
            self.model.version += 1
        self.optimiser.zero_grad()
        return metrics | {"skipped": int(not finite)}

    def accumulate(self, examples: Sequence[Example]) -> dict[str, Tensor | float]:
        """Adds the gradient of the weighted mean loss, however it is split into micro-batches."""
        total_weight = sum(example.weight for example in examples)
        active = [example for example in examples if example.weight and example.continuations]
        groups = [example.continuations for example in active]
        loss, entropy = torch.zeros(2, device=self.model.device)
        computed_tokens = scored_tokens = 0
        for members in self.model.microbatches(groups, self.tokens_per_microbatch):
            scored = self.model.score([c for i in members for c in groups[i]], self.temperature)
            remaining = iter(scored.logprobs)
            terms = [
                active[i].loss([next(remaining) for _ in groups[i]]) * active[i].weight
                for i in members
            ]
            part = torch.stack(terms).sum() / total_weight
            part.backward()
            loss = loss + part.detach()
            entropy = entropy + scored.entropy.sum()
            computed_tokens += scored.computed_tokens
            scored_tokens += len(scored.entropy)
        return {
            "loss": loss,
            "entropy": entropy / max(scored_tokens, 1),
            "computed_tokens": computed_tokens,
            "scored_tokens": scored_tokens,
        }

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
        self._swap_reference()
        try:
            return self.score(continuations)
        finally:
            self._swap_reference()

    def _swap_reference(self) -> None:
        for weight, other in zip(self.weights, self._reference, strict=True):
            weight.data, other.data = other.data, weight.data
