"""The learner over several ranks. Every rank sees all the examples, and computes its share."""

from collections.abc import Sequence

from torch import Tensor
from torch.distributed.tensor import DTensor

from act.models.sharded import IDLE, ShardedModel
from act.models.tree import Continuation
from act.runtime import ranks
from act.training.example import Example
from act.training.learner import Learner, Sums
from act.training.losses import NllLoss


class ShardedLearner(Learner):
    model: ShardedModel

    @ranks.together
    def update(self, examples: Sequence[Example], learning_rate: float) -> dict[str, float]:
        self.model.drop_copy()
        return super().update(examples, learning_rate)

    @ranks.together
    def fix_reference(self) -> None:
        super().fix_reference()

    @ranks.together
    def score_reference(self, continuations: Sequence[Continuation]) -> list[Tensor]:
        return super().score_reference(continuations)

    @ranks.together
    def keep(self, name: str) -> None:
        super().keep(name)

    @ranks.together
    def blend(self, name: str, share: float) -> None:
        super().blend(name, share)

    @ranks.together
    def swap(self, name: str) -> None:
        super().swap(name)

    @ranks.together
    def is_finite(self) -> bool:
        shards = (w.to_local() if isinstance(w, DTensor) else w for w in self.weights)
        return all(ranks.gather(all(bool(shard.isfinite().all()) for shard in shards)))

    def _passes(self, examples: Sequence[Example], total_weight: float) -> list[Sums]:
        groups = [example.continuations for example in examples]
        own = []
        for members in self.model.rounds(groups, self.tokens_per_microbatch):
            if members:
                own.append(self._backward([examples[i] for i in members], total_weight))
            else:
                self._backward([Example((IDLE,), NllLoss(), weight=0)], total_weight)
        return [sums for part in ranks.gather(own) for sums in part]

    def _grad_norm(self) -> Tensor:
        norm = super()._grad_norm()
        return norm.full_tensor() if isinstance(norm, DTensor) else norm
