"""Real sizes, real 16-bit matmuls and the absence of synchronisation."""

import subprocess
import sys

import pytest
import torch

from act_kernels import linear_logprobs, logprobs, rows
from tests.kernel.reference import check_head, check_logits, problem

pytestmark = pytest.mark.gpu


def test_auto_takes_triton():
    assert rows.select("auto", torch.device("cuda")).__name__ == "act_kernels.triton_rows"


@pytest.mark.parametrize("train", [("hidden",), ("hidden", "weight")])
@pytest.mark.parametrize(("tokens", "vocabulary"), [(513, 151936), (8200, 16384 + 1105)])
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.04), (torch.float16, 0.005)]
)
def test_real_sizes(train, tokens, vocabulary, dtype, tolerance):
    hidden, weight, targets, _ = problem((tokens,), 576, vocabulary, "cuda", dtype)
    targets[::7] = -100
    check_head("triton", hidden, weight, targets, train=train, tolerance=tolerance)


def test_real_logits():
    hidden, weight, targets, _ = problem((257,), 64, 151936, "cuda", torch.bfloat16)
    check_logits("triton", hidden @ weight.T, targets, entropy_grad=True, tolerance=0.005)


def test_a_frozen_head_repeats_exactly_in_under_a_gibibyte():
    hidden = torch.randn(8192, 4096, dtype=torch.bfloat16, device="cuda", requires_grad=True)
    weight = hidden.new_empty(151936, 4096).normal_(std=0.05)
    targets = torch.randint(151936, (8192,), device="cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    first, second = (
        torch.autograd.grad(linear_logprobs(hidden, weight, targets).logprobs.sum(), hidden)[0]
        for _ in range(2)
    )
    assert torch.cuda.max_memory_allocated() - before < 2**30
    assert torch.equal(first, second)


@pytest.mark.parametrize("trainable", [False, True])
def test_the_host_never_waits(trainable):
    hidden, weight, targets, _ = problem((64,), 64, 20000, "cuda", torch.bfloat16)
    hidden.requires_grad_(), weight.requires_grad_(trainable)
    torch.cuda.set_sync_debug_mode("error")
    try:
        linear_logprobs(hidden, weight, targets).logprobs.sum().backward()
        logprobs(hidden @ weight.T, targets).logprobs.sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")


OUT_OF_RANGE = """
import torch
from act_kernels import logprobs

logprobs(torch.zeros(1, 4, device="cuda"), torch.tensor([4], device="cuda"))
torch.cuda.synchronize()
"""


def test_a_target_out_of_range_stops_the_process():
    command = [sys.executable, "-c", OUT_OF_RANGE]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode != 0
    assert "device-side assert" in result.stderr
