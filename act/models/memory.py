"""Turns running out of memory into advice."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from act.errors import ActError


def is_out_of_memory(error: BaseException) -> bool:
    # PyTorch's CPU allocator raises a plain RuntimeError.
    on_a_cpu = isinstance(error, RuntimeError) and "DefaultCPUAllocator" in str(error)
    return on_a_cpu or isinstance(error, MemoryError | torch.OutOfMemoryError)


@contextmanager
def memory_advice(doing: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        raise ActError(f"Ran out of memory while {doing}. {remedy}.") from error
