"""TRL's side of `benchmarks.grpo_step`, set up to be as fast as it can."""

import tempfile
import time
from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer

from act.models.tree import Continuation
from benchmarks import workloads
from benchmarks.harness import synchronize
from benchmarks.workloads import Demonstrations, Groups, Setup, Workload


class _Stopwatch(TrainerCallback):
    def __init__(self, device: torch.device) -> None:
        self.device, self.began = device, 0.0
        self.seconds: list[float] = []

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        synchronize(self.device)
        self.began = time.perf_counter()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        synchronize(self.device)
        self.seconds.append(time.perf_counter() - self.began)


class _GrpoOnIds(GRPOTrainer):
    def _tokenize_prompts(self, prompts: list[str]) -> Any:
        return [[int(word) for word in prompt.split()] for prompt in prompts], None


def prepare(
    setup: Setup, work: Workload, updates: int, **setting: Any
) -> Callable[[], list[float]]:
    """Returns what runs the updates, and gives the seconds of each."""
    made = trainer(setup, work, updates, **setting)
    stopwatch = _Stopwatch(setup.device)
    made.add_callback(stopwatch)

    def run() -> list[float]:
        # Off a GPU, TRL runs its head over the prompt positions too. This switch, which nothing
        # else in that module reads, makes it score the replies alone, as it does on a GPU.
        with mock.patch("trl.trainer.utils._use_triton", return_value=True):
            made.train()
        return stopwatch.seconds

    return run


def trainer(
    setup: Setup,
    work: Workload,
    updates: int,
    rows: int,
    checkpointing: bool = False,
    row_a_step: bool = False,
    **extra: Any,
) -> Any:
    """`rows` is the micro-batch. Sampling always takes the whole update in one batch."""
    module, tokenizer = setup.load()
    data = _rows(work, row_a_step)
    total = len(data) * (workloads.SAMPLES_PER_PROMPT if isinstance(work, Groups) else 1)
    rows = min(rows, total)
    common = {
        "output_dir": tempfile.gettempdir(),
        "max_steps": updates,
        "per_device_train_batch_size": rows,
        "gradient_accumulation_steps": -(-total // rows),
        "gradient_checkpointing": checkpointing,
        "learning_rate": workloads.LEARNING_RATE,
        "bf16": setup.dtype == torch.bfloat16,
        "use_cpu": setup.device.type == "cpu",
        # The shapes repeat, so the padding that TRL adds on an H100 would only cost it time.
        "pad_to_multiple_of": None,
        "save_strategy": "no",
        "logging_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    lora = LoraConfig(
        r=workloads.LORA_RANK,
        lora_alpha=workloads.LORA_ALPHA,
        target_modules="all-linear",
        task_type="CAUSAL_LM",
    )
    parts = {"train_dataset": Dataset.from_list(data), "processing_class": tokenizer}
    if isinstance(work, Demonstrations):
        config = SFTConfig(**common, max_length=None, **extra)
        return SFTTrainer(module, args=config, peft_config=lora, **parts)
    config = GRPOConfig(
        **common,
        num_generations=workloads.SAMPLES_PER_PROMPT,
        max_completion_length=work.reply_tokens,
        generation_kwargs={"min_new_tokens": work.reply_tokens},
        shuffle_dataset=False,
        **{"loss_type": "grpo", **extra},
    )
    return _GrpoOnIds(module, _reward, args=config, peft_config=lora, **parts)


def _reward(completions: Sequence[str], **_: Any) -> list[float]:
    return workloads.rewards(len(completions))


def _rows(work: Workload, row_a_step: bool) -> list[dict[str, Any]]:
    if isinstance(work, Groups):
        return [{"prompt": " ".join(map(str, prompt))} for prompt in work.prompts]
    if row_a_step:
        return [_labelled([step]) for episode in work.episodes for step in episode]
    return [_labelled(episode) for episode in work.episodes]


def _labelled(steps: Sequence[Continuation]) -> dict[str, Any]:
    """The row that `assistant_only_loss` would make."""
    ids = steps[-1].prompt + steps[-1].tokens
    labels = [-100] * len(ids)
    for step in steps:
        labels[len(step.prompt) : len(step.prompt) + len(step.tokens)] = step.tokens
    return {"input_ids": list(ids), "labels": labels}
