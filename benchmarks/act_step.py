"""act's side of `benchmarks.grpo_step`: the calls that its stages make."""

from collections.abc import Callable
from functools import partial

from act.inference.local import LocalSampler
from act.inference.protocol import SamplingParams
from act.models.loading import Tuning, prepare_model
from act.training.grpo import Group, grpo_examples
from act.training.learner import Learner
from act.training.losses import sft_examples
from benchmarks import workloads
from benchmarks.harness import seconds_per_call
from benchmarks.workloads import Groups, Setup, Workload

# What `tokens_per_microbatch` defaults to.
_BUDGET = {"cpu": 5120, "cuda": 8192}
_LEAN_BUDGET = 700


def prepare(
    setup: Setup,
    work: Workload,
    updates: int,
    share: bool = True,
    lean: bool = False,
) -> Callable[[], list[float]]:
    """Returns what runs the updates, and gives the seconds of each."""
    tuning = Tuning(workloads.LORA_RANK, workloads.LORA_ALPHA, checkpoint_activations=lean)
    model = prepare_model(*setup.load(), setup.dtype, tuning)
    model.share = share
    model.chat.stop_ids = frozenset()
    learner = Learner(model, _LEAN_BUDGET if lean else _BUDGET[setup.device.type])
    update = partial(_update, learner, LocalSampler(model), work)
    return lambda: [seconds_per_call(update, setup.device) for _ in range(updates)]


def _update(learner: Learner, sampler: LocalSampler, work: Workload) -> None:
    if isinstance(work, Groups):
        count = workloads.SAMPLES_PER_PROMPT
        groups = sampler.sample(work.prompts, SamplingParams(work.reply_tokens, count))
        rewards = [workloads.rewards(count)] * len(groups)
        examples = grpo_examples(learner, list(map(Group, work.prompts, groups, rewards)))
    else:
        steps = [step for episode in work.episodes for step in episode]
        examples = sft_examples(steps)
    if learner.update(examples, workloads.LEARNING_RATE)["skipped"]:
        raise RuntimeError("the update was not finite")
