import json
import os
import subprocess
import sys

import pytest

from tests.logs.samples import call, chat, write

pytestmark = pytest.mark.slow


def calls(n):
    messages = chat(f"Settle account {n}.")["messages"]
    for step in range(10):
        made = call(f"tool{step % 4}", {"account": n, "line": step}, "1")
        messages.append({"role": "assistant", "tool_calls": [made]})
        messages.append({"role": "tool", "content": f"Line {step} of {n}. " + "Fine. " * 30})
    return messages


def nearly_identical(n):
    return chat(*[f"Room {n}.", f"Action: go {'west' if n % 500 == 0 else 'east'}"] * 10)


def one_episode(steps):
    return chat(*(text for n in range(steps) for text in (f"Room {n}.", f"Action: go {n}")))


def measure(folder, records, steps):
    """CPU seconds and peak bytes of the whole command, in a process of its own."""
    out = folder / str(steps)
    command = ["build-pairs", "--from", str(write(folder, records)), "--out", str(out)]
    child = subprocess.Popen([sys.executable, "-c", "import act_cli.main as m; m.main()", *command])
    _, status, usage = os.wait4(child.pid, 0)
    child.returncode = status
    assert status == 0
    kept = json.loads((out / "manifest.json").read_text())["kept"]
    assert sum(split["steps"] for split in kept.values()) == steps
    seconds, peak = usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024
    print(f"\n{steps:,} steps: {seconds:.1f} CPU seconds, {peak / 1e9:.2f} GB")
    return seconds, peak


def test_distinct_tool_calls_grow_linearly(tmp_path):
    seconds, peak = measure(tmp_path, map(calls, range(10_000)), 100_000)
    assert seconds < 60 and peak < 2e9
    more_seconds, more_peak = measure(tmp_path, map(calls, range(100_000)), 1_000_000)
    assert more_seconds < 15 * seconds and more_peak < 12 * peak


@pytest.mark.parametrize("shape", ["nearly_identical", "one_episode"])
def test_awkward_logs_take_under_a_minute(tmp_path, shape):
    alike = map(nearly_identical, range(10_000))
    records = [one_episode(100_000)] if shape == "one_episode" else alike
    seconds, peak = measure(tmp_path, records, 100_000)
    assert seconds < 60 and peak < 2e9
