import importlib.util
from typing import NamedTuple

import pytest
import torch

from act_kernels import api, head, rows

needs_triton = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")
needs_interpreter = pytest.mark.skipif(torch.cuda.is_available(), reason="Triton runs on the GPU")


class Runner(NamedTuple):
    backend: str
    device: str


@pytest.fixture(
    params=[
        pytest.param(Runner("torch", "cpu"), id="torch"),
        pytest.param(
            Runner("triton", "cpu"), id="interpreter", marks=[needs_triton, needs_interpreter]
        ),
        pytest.param(Runner("torch", "cuda"), id="torch-gpu", marks=pytest.mark.gpu),
        pytest.param(Runner("triton", "cuda"), id="triton-gpu", marks=pytest.mark.gpu),
    ]
)
def runner(request):
    return request.param


@pytest.fixture
def small_tiles(runner, monkeypatch):
    """Tiles of 4 x 48, so that small inputs cross tile edges in both directions."""
    kernels = rows.select(runner.backend, torch.device(runner.device))
    monkeypatch.setattr(kernels, "tile_shape", lambda device: (4, 48))
    if runner.backend == "triton":
        monkeypatch.setattr(kernels, "_STREAMING_BLOCK", 64)


@pytest.fixture
def as_on_cuda(monkeypatch):
    """Makes CUDA's choices on the CPU too: tiles stay 16-bit, and ignored rows stay in them."""
    monkeypatch.setattr(api, "_on_host", lambda targets: False)
    monkeypatch.setattr(head, "matmul_dtype", lambda hidden, weight: hidden.dtype)
