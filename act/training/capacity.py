"""How many tokens a backward pass has memory for, and how many layers it must recompute."""

from dataclasses import dataclass

from act.models.language_model import LanguageModel

# The backward pass of one layer holds its gradients beside its activations.
_LAYERS_IN_USE = 1.5


@dataclass(frozen=True)
class Capacity:
    """`free` is the bytes that activations may take."""

    model: LanguageModel
    free: float

    def tokens(self, recomputing: bool) -> float:
        """The most in one micro-batch, with every layer recomputed or with none."""
        return max(self.free, 0) / self._token_bytes(len(self.model.trained_layers) * recomputing)

    def recomputed(self, tokens: int) -> int:
        """The fewest layers to recompute with which `tokens` fit, or else all of them."""
        layers = len(self.model.trained_layers)
        return next(
            (n for n in range(layers) if tokens * self._token_bytes(n) <= self.free), layers
        )

    def _token_bytes(self, recomputed: int) -> float:
        model, sizes = self.model, self.model.footprint
        recomputed *= model.causal_lm.supports_gradient_checkpointing
        kept = max(len(model.trained_layers), 1) - recomputed + _LAYERS_IN_USE
        return kept * sizes.kept + recomputed * sizes.checkpoint + model.logit_bytes
