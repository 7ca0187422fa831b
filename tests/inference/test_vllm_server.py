"""Training and evaluation against a real vLLM server, with a tiny model."""

import os
import socket
import subprocess
import time
from contextlib import suppress

import pytest

import act
from act.config.settings import ModelSettings
from act.inference.loading import open_generator
from act.inference.protocol import Constraint, SamplingParams
from act.models.tree import Continuation
from tests.support import tiny
from tests.support.run_folders import metrics

PROGRAM = os.environ.get("ACT_TEST_VLLM_PROGRAM")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not PROGRAM, reason="ACT_TEST_VLLM_PROGRAM names no `vllm` program"),
]
FP32 = ModelSettings(dtype="fp32")


@pytest.fixture(scope="module")
def base(toy_pairs, tmp_path_factory):
    """A model that keeps the format and often errs. vLLM's heads have at least 32 dimensions."""
    folder = tmp_path_factory.mktemp("vllm")
    model = tiny.save(folder / "random", head_dim=32)
    settings = tiny.FAST | {"steps": 40, "episodes_per_step": 6}
    return act.train("imitation", toy_pairs, folder / "run", model=model, settings=settings)


@pytest.fixture(scope="module")
def url(base):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    command = [PROGRAM, "serve", base / "model", "--host", "127.0.0.1", "--port", str(port)]
    command += ["--enable-lora", "--max-lora-rank", "16", "--logprobs-mode", "processed_logprobs"]
    command += ["--enforce-eager", "--max-model-len", "1024", "--dtype", "float32"]
    variables = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "True", "VLLM_CPU_KVCACHE_SPACE": "1"}
    variables |= {"VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1", "HF_HUB_OFFLINE": "1"}
    with subprocess.Popen(command, env=os.environ | variables) as process:
        try:
            deadline = time.monotonic() + 600
            while True:
                assert process.poll() is None and time.monotonic() < deadline, "vLLM did not start"
                with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(1)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.terminate()


@pytest.fixture(scope="module")
def trained(base, url, toy_pairs, tmp_path_factory):
    settings = {"steps": 4, "episodes_per_step": 4, "samples_per_prompt": 4, "temperature": 1.3}
    settings |= {"max_reply_tokens": 16, "learning_rate": 5e-3, "lora_rank": 8, "dtype": "fp32"}
    out = tmp_path_factory.mktemp("grpo") / "run"
    return act.train("action-rl", toy_pairs, out, init=base, settings=settings | {"server": url})


def prompts_of(generator):
    chat = generator.model.chat
    return [chat.prompt([{"role": "user", "content": text}]) for text in ("Open it.", "Red key?")]


def test_grpo_samples_from_each_steps_adapter(base, trained):
    rows = metrics(trained)
    assert len(rows) == 4 and all(row["gradient_norm"] > 0 for row in rows)
    gap = max(row["sampler_gap"] for row in rows)
    scores = []
    for run in (base, trained):
        with open_generator(run, FP32) as generator:
            reply = Continuation(prompts_of(generator)[0], generator.model.chat.reply("take key"))
            scores += generator.model.score_all([reply], 99)
    # A server that ignored the adapter would be this far off.
    moved = (scores[0] - scores[1]).abs().mean()
    print(f"The largest sampler_gap is {gap:.2g}, and the adapter moves a token by {moved:.2g}.")
    assert gap < 0.01 < 0.1 < moved


@pytest.mark.parametrize("decoding", [{}, {"decoding": "valid", "avoid_loops": True}])
def test_an_evaluation_gives_what_it_does_locally(decoding, trained, url, tmp_path):
    settings = {"measures": ["action", "live"], "episodes": 12, "dtype": "fp32"} | decoding
    for name, server in {"local": None, "served": url}.items():
        act.evaluate(trained, settings=settings | {"server": server}, out=tmp_path / name)
    for file in ("outcomes.jsonl", "episodes.jsonl"):
        local, served = (next(tmp_path.glob(f"{n}/*/{file}")) for n in ("local", "served"))
        assert served.read_text() == local.read_text()
    assert " key" in served.read_text()


def test_a_grammar_holds_as_it_does_locally(trained, url):
    grammar = 'start: "pay(" %json {"const": {"sum": 7}} ")" | "wait({})"'
    sampling = SamplingParams(40, 1, 0, constraints=(Constraint(grammar=grammar),) * 2)
    found = []
    for server in (None, url):
        with open_generator(trained, FP32, server) as generator:
            drawn = generator.sampler.sample(prompts_of(generator), sampling)
        found.append([sample.text for (sample,) in drawn])
    assert found[0] == found[1] and all(text.startswith(("pay(", "wait(")) for text in found[1])
