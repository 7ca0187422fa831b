"""How near finished training runs came to the CPU's matmul rate.

A run's limit is the time that the matmuls of its trained and sampled tokens would take at the rate
of a large matmul. Reading prompts to sample, play under constrained decoding, a reference model's
scores, recomputed activations, attention and all else count against act.
Run it on the machine that trained, with as many threads.
"""

import argparse
from collections import Counter
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from act.data.runs import Run
from act.models.checkpoint import is_mixture
from act.models.loading import choose_device, choose_dtype
from act.runtime.files import read_jsonl
from benchmarks.matmul_share import matmul_rate
from benchmarks.workloads import Setup

_COUNTS = ("seconds", "computed_tokens", "scored_tokens", "sampled_tokens")


def operations(model: str, depth: float, counts: Counter[str]) -> float:
    """With an adapter, backward costs as much as forward, in the top `depth` of the layers."""
    with torch.device("meta"):
        module = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(model))
    if is_mixture(module):
        raise SystemExit(f"{model} is a mixture of experts, whose work is not counted here.")
    linear = (one for one in module.base_model.modules() if isinstance(one, torch.nn.Linear))
    layers = 2 * sum(one.weight.numel() for one in linear)
    head = 2 * module.get_output_embeddings().weight.numel()
    trained = counts["computed_tokens"] * layers * (1 + depth) + counts["scored_tokens"] * 2 * head
    return float(trained + counts["sampled_tokens"] * (layers + head))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.run_limit", description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN")
    device = choose_device("cpu")
    for folder in parser.parse_args().runs:
        config, counts = Run.open(folder).config, Counter[str]()
        if not config.settings["lora_rank"]:
            parser.error(f"{folder} trained every weight. Only runs with an adapter are counted.")
        for row in read_jsonl(folder / "metrics.jsonl"):
            counts.update({name: row.get(name, 0) for name in _COUNTS})
        setup = Setup(config.model, device, choose_dtype(config.settings["dtype"], device))
        work = operations(config.model, config.settings["lora_depth"], counts)
        rate, seconds = matmul_rate(setup), counts["seconds"]
        print(
            f"{folder}: {seconds:.0f} s, against {work / rate:.0f} s for {work / 1e12:.0f} TFLOP "
            f"at {rate / 1e9:.0f} GFLOP/s: {work / rate / seconds:.0%}",
            flush=True,
        )


if __name__ == "__main__":
    main()
