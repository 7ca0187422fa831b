"""How many tokens a backward pass has memory for, and how many layers it must recompute."""

from dataclasses import dataclass

from act.models.language_model import LanguageModel

# The backward pass of one layer holds its gradients beside its activations.
_LAYERS_IN_USE = 1.5


@dataclass(frozen=True)
class Capacity:
    """Sizes micro-batches for a model whose activations may take `free` bytes."""

    model: LanguageModel
    free: float

    def tokens(self, recomputing: bool) -> float:
        """Returns the most tokens in a micro-batch, with every layer recomputed or with none."""
        recomputed = len(self.model.trained_layers) if recomputing else 0
        return max(self.free, 0) / self._token_bytes(recomputed)

    def recomputed(self, tokens: int) -> int:
        """Returns the fewest layers to recompute so that `tokens` fit, or else all of them."""
        layers = len(self.model.trained_layers)
        return next(
            (n for n in range(layers) if tokens * self._token_bytes(n) <= self.free), layers
        )

    def _token_bytes(self, recomputed: int) -> float:
        model, sizes = self.model, self.model.footprint
        if not model.causal_lm.supports_gradient_checkpointing:
            recomputed = 0
        kept = max(len(model.trained_layers), 1) - recomputed + _LAYERS_IN_USE
        return kept * sizes.kept + recomputed * sizes.checkpoint + model.logit_bytes
