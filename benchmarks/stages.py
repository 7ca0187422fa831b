"""Trains every stage for a few steps on a tiny model, resumes one, and exports it.

It checks that they run on this machine's device. It needs the checkout's tests, and no network.
"""

import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import act
from act.extend import Completion
from act_data_builders import build_pairs, build_questions

_SAMPLED = {"samples_per_prompt": 4, "max_reply_tokens": 12}
_ROUNDS = {"steps_per_round": 2, "episodes_per_round": 4, "decoding": "valid"}
_SORTING = {"generate": "sorting", "max_words": 3, "questions": 4, "train_questions": 16}
CASES: dict[str, tuple[str, dict[str, Any]]] = {
    "imitation": ("imitation", {"judge_weight": 1}),
    "direct critic": ("critic", {"judge": "direct"}),
    "pointwise critic": ("critic", {"judge": "pointwise"}),
    "reasoned critic": ("critic", _SAMPLED | {"rationales": "simulator", "warm_start_steps": 1}),
    "offline action-rl": ("action-rl", _SAMPLED | {"kl_beta": 0.1}),
    "online action-rl": (
        "action-rl",
        _SAMPLED
        | {
            "mode": "online",
            "advantage": "step",
            "reward": "benchmarks.stages:by_length",
            "max_reply_tokens": 16,
        },
    ),
    "early-experience": ("early-experience", {"max_reply_tokens": 24}),
    "dpo": ("dpo", {}),
    "choice": ("choice", {}),
    "dagger": ("dagger", _ROUNDS),
    "self-imitation": ("self-imitation", _ROUNDS),
    "lac": ("lac", {}),
    "nlac": ("nlac", {"max_reply_tokens": 24, "temperature": 0.3}),
    "critique-grpo": ("critique-grpo", _SAMPLED),
    "rl4f": ("rl4f", {"warm_start_steps": 1, "max_answer_tokens": 6, "max_critique_tokens": 6}),
}


def by_length(completion: Completion) -> float:
    """A reward that differs within a group, even for a policy that never wins."""
    return len(completion.text)


def build_data(folder: Path) -> tuple[Path, Path]:
    toy = {"env": "tests.toy_env:AdvisedDoors", "episodes": 12}
    return build_pairs(folder / "pairs", toy).folder, build_questions(folder / "q", _SORTING).folder


def train(case: str, data: tuple[Path, Path], model: Path, out: Path, **changes: Any) -> Path:
    stage, own = CASES[case]
    settings = {"steps": 2, "episodes_per_step": 2} | own | changes
    # A tiny model meets no method's precondition.
    settings |= {"precondition_items": 0} if stage in ("lac", "nlac", "rl4f") else {}
    settings |= {"task_model": str(model)} if stage == "rl4f" else {}
    source = data[stage in ("critique-grpo", "rl4f")]
    return act.train(stage, source, out, model=model, settings=settings)


def failures(folder: Path) -> Iterator[str]:
    tiny: Any = __import__("tests.support.tiny").support.tiny
    data, base = build_data(folder), tiny.save(folder / "base")
    start = train("imitation", data, base, folder / "start", steps=40, **tiny.FAST) / "model"
    for number, case in enumerate(CASES):
        try:
            train(case, data, start, folder / str(number), checkpoint_every=1)
        except Exception as error:
            yield f"{case}: {error!r}"
    for name in ("model", "checkpoints/step_000002"):
        shutil.rmtree(folder / "0" / name)
    act.evaluate(act.train("imitation", data[0], folder / "0", resume=True))
    act.export(folder / "0", folder / "export")


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        sys.exit("\n".join(failures(Path(scratch))) or 0)
