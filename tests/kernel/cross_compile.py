"""Compiles the launches of a Qwen3-8B head for a GPU that need not be present.

`python -m tests.kernel.cross_compile 80 90` prints one JSON line a kernel. The arguments are those
that `triton_rows` really passes, specialised by Triton's own rules.
"""

import json
import re
import subprocess
import sys
import tempfile
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from act_kernels import triton_rows
from act_kernels.statistics import Transform


class Recorder:
    """Stands in for a kernel and keeps the arguments of its launch."""

    def __getitem__(self, grid):
        return self.record

    def record(self, *args, **kwargs):
        self.args, self.kwargs = args, kwargs


def calls():
    tile = torch.empty(2, triton_rows.tile_shape(torch.device("cuda"))[1], dtype=torch.bfloat16)
    half, bias = torch.empty_like(tile, dtype=torch.float16), torch.empty(tile.shape[1])
    targets, four, total = torch.zeros(2, dtype=torch.long), torch.empty(4, 2), torch.empty(2, 4096)
    plain, capped = Transform(), Transform(0.7, 30.0)
    yield "summarise", "plain", (tile.new_empty(2, 151936), targets, four, plain)
    yield "fold", "scoring", (tile, 0, None, targets, four, plain, None, 1.0)
    yield "fold", "plain", (tile, 0, None, targets, four, plain, total, 1.0)
    yield "fold", "capped", (half, 0, bias, targets, four, capped, total, 2.0**15)
    yield "differentiate", "plain", (tile, 0, None, targets, four, plain, tile)
    yield "differentiate", "capped", (half, 0, bias, targets, four, capped, half)


def compile_call(name, arguments, capability):
    with mock.patch.object(triton_rows.triton_kernels, name, Recorder()) as launch:
        getattr(triton_rows, name)(*arguments)
    kernel, target = getattr(triton_rows.triton_kernels, name), GPUTarget("cuda", capability, 32)
    backend = make_backend(target)
    bind = create_function_from_signature(kernel.signature, kernel.params, backend)
    options, signature, constants, attributes = kernel._pack_args(
        backend, launch.kwargs, *bind(*launch.args, **launch.kwargs)
    )
    for parameter, value in zip(kernel.arg_names, launch.args, strict=False):
        assert value is not None or signature[parameter] == "constexpr", parameter
    source = ASTSource(kernel, signature, constants, attributes)
    return triton.compile(source, target=target, options=options.__dict__)


def resources(compiled):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        usage = subprocess.check_output(command, text=True, timeout=60)
    registers, stack = re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()
    return {
        "registers": int(registers),
        "stack_bytes": int(stack),
        "shared_bytes": compiled.metadata.shared,
        "wide_loads": bool(re.search(r"ld\.global\S*\.v4\.b32", compiled.asm["ptx"])),
    }


if __name__ == "__main__":
    for capability in map(int, sys.argv[1:]):
        for name, variant, arguments in calls():
            found = resources(compile_call(name, arguments, capability))
            print(json.dumps({"kernel": name, "variant": variant, "sm": capability} | found))
