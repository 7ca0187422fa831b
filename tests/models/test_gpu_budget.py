"""Qwen3-8B's jobs fit their cards, and a step of decoding is short, as traced on fake tensors."""

import shutil
import sys

import pytest

from benchmarks import gpu_budget

WEIGHTS = 8_190_735_360 * 2


@pytest.mark.long
@pytest.mark.parametrize("card", [24, pytest.param(80, marks=pytest.mark.slow)])
@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("g++"), reason="needs Linux's g++")
def test_every_job_keeps_within_its_budget(card):
    rows = gpu_budget.measure(list(gpu_budget.CASES), [card])
    assert len(rows) == 6
    for row in rows:
        assert WEIGHTS < row["peak_bytes"] < 0.92 * row["card_gib"] * 2**30, row
        if row["case"] not in ("imitation", "critic"):
            # Each of the 36 layers has four matmuls at the very least.
            assert 36 * 4 < row["launches"] <= 1200 and 1 <= row["host_reads"] <= 2, row
