"""What the benchmarks share: memory, timing, notices and the report."""

import ctypes
import gc
import json
import os
import platform
import re
import resource
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

_CLEAR_REFS = Path("/proc/self/clear_refs")
_PACKAGES = ("torch", "triton", "transformers", "trl", "liger-kernel", "cut-cross-entropy")


def notice(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def describe(error: BaseException) -> str:
    """An exception in one line, for a notice."""
    return f"{type(error).__name__}: {error}".splitlines()[0][:200]


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def seconds_per_call(work: Callable[[], object], device: torch.device, calls: int = 1) -> float:
    """Wall-clock time, including whatever `work` leaves queued on the device."""
    synchronize(device)
    began = time.perf_counter()
    for _ in range(calls):
        work()
    synchronize(device)
    return (time.perf_counter() - began) / calls


@dataclass
class Peak:
    """The most bytes held during a block, and the bytes already held when it began."""

    total_bytes: int = 0
    baseline_bytes: int = 0

    @property
    def extra_bytes(self) -> int:
        return max(0, self.total_bytes - self.baseline_bytes)


def _resident_bytes(field: str) -> int:
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    status = Path("/proc/self/status").read_text()
    return int(re.findall(rf"{field}:\s*(\d+) kB", status)[0]) * 1024


def _reset_resident_peak() -> None:
    # Freed pages that malloc still holds would be reused without showing up as growth.
    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
    try:
        _CLEAR_REFS.write_text("5")
    except OSError:
        notice("the peak of resident memory cannot be reset here: it covers the whole process")


@contextmanager
def peak_memory(device: torch.device) -> Iterator[Peak]:
    """Measure a block: allocated tensors on CUDA, the process's resident memory on a CPU.

    The result is complete once the block ends. Blocks do not nest.
    """
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        peak = Peak(baseline_bytes=torch.cuda.memory_allocated(device))
        yield peak
        peak.total_bytes = torch.cuda.max_memory_allocated(device)
    else:
        gc.collect()
        _reset_resident_peak()
        peak = Peak(baseline_bytes=_resident_bytes("VmRSS"))
        yield peak
        peak.total_bytes = _resident_bytes("VmHWM")


def machine(device: torch.device) -> dict[str, Any]:
    """The hardware and versions that a figure must be quoted with."""
    name = platform.machine()
    if device.type == "cuda":
        name = torch.cuda.get_device_name(device)
    else:
        with suppress(OSError, IndexError):
            name = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
    versions = {"python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    resets = device.type == "cuda" or os.access(_CLEAR_REFS, os.W_OK)
    found = {"device": name, "threads": torch.get_num_threads(), "versions": versions}
    return found | {"peak_bytes_of": "the work" if resets else "the whole process"}


class Report:
    """Collects rows. `out` is replaced after each, so a crash loses nothing already measured."""

    def __init__(self, device: torch.device, out: Path | None = None) -> None:
        self.rows: list[dict[str, Any]] = []
        self._machine = machine(device)
        self._out = out
        self._save()

    def add(
        self,
        case: str,
        implementation: str,
        seconds: Sequence[float],
        peak_bytes: int,
        **details: Any,
    ) -> None:
        """Record the median and range of the runs' `seconds`; `details` become further keys."""
        row = {
            "case": case,
            "implementation": implementation,
            "seconds": statistics.median(seconds),
            "peak_bytes": peak_bytes,
            "seconds_min": min(seconds),
            "seconds_max": max(seconds),
            "runs": len(seconds),
        }
        self.rows.append(row | details)
        self._save()
        notice(_line(self.rows[-1]))

    def show(self, as_json: bool) -> None:
        print(self._json() if as_json else "\n".join(map(_line, self.rows)))

    def _json(self) -> str:
        return json.dumps({"rows": self.rows, "machine": self._machine}, indent=1)

    def _save(self) -> None:
        if self._out is not None:
            self._out.parent.mkdir(parents=True, exist_ok=True)
            partial = self._out.with_name(f".{self._out.name}.{os.getpid()}")
            partial.write_text(self._json() + "\n")
            partial.replace(self._out)


def _line(row: dict[str, Any]) -> str:
    errors = "".join(f"  {key} {value:.0e}" for key, value in row.items() if key.endswith("_error"))
    return (
        f"{row['case']:<34}{row['implementation']:<26}{row['seconds']:>9.4g} s "
        f"({row['seconds_min']:.4g} to {row['seconds_max']:.4g})"
        f"{row['peak_bytes'] / 2**20:>9,.0f} MiB{errors}"
    )
