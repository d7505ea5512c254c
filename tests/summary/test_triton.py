"""The suites that every back end passes, run on the Triton kernels in Triton's interpreter, which needs no GPU."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

SUITES = ["test_kernels.py", "test_repeating.py", "test_triton_edges.py", "test_triton_checked.py"]


@pytest.mark.slow
def test_the_shared_suites_pass_in_the_interpreter():
    suites = [str(Path(__file__).with_name(name)) for name in SUITES]
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", *suites]
    result = subprocess.run(command, env={**os.environ, "TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-5000:]
