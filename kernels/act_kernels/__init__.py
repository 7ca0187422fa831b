"""Token log-probabilities and entropies in bounded memory, forward and backward."""

from act_kernels.api import IGNORE_INDEX, Backend, Scores, linear_logprobs, logprobs

__all__ = ["IGNORE_INDEX", "Backend", "Scores", "linear_logprobs", "logprobs"]
