import json
import os
import subprocess
import sys

import pytest

from tests.kernel.conftest import needs_triton


@needs_triton
@pytest.mark.long
def test_kernels_compile_for_sm_80_and_sm_90(pytestconfig):
    output = subprocess.check_output(
        [sys.executable, "-m", "tests.kernel.cross_compile", "80", "90"],
        cwd=pytestconfig.rootpath,
        env={name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"},
        timeout=300,
    )
    reports = [json.loads(line) for line in output.splitlines()]
    assert {(report["kernel"], report["sm"]) for report in reports} == {
        (kernel, sm) for kernel in ("summarise", "fold", "differentiate") for sm in (80, 90)
    }
    for report in reports:
        assert report["stack_bytes"] == 0, f"registers spill: {report}"
        assert report["shared_bytes"] <= 48 * 1024, report
        assert report["wide_loads"], report
