"""The Triton kernels on a machine with no GPU: run in the interpreter, and compiled for real cards."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

triton = pytest.importorskip("triton")


def test_the_shared_suite_passes_in_the_interpreter():
    suite = Path(__file__).with_name("test_kernels.py")
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", str(suite)]
    result = subprocess.run(command, env={**os.environ, "TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-5000:]


def compiled(name, architecture, **constants):
    from triton.backends.compiler import GPUTarget

    from lit_layerstats.summary.kernels import triton_kernel

    kernel = getattr(triton_kernel, name)
    types = {"jobs": "*i64", "rows": "i32", "width": "i32", "DTYPE": "constexpr"}
    source = triton.compiler.ASTSource(kernel, {arg: types.get(arg, "*fp64") for arg in kernel.arg_names}, constants)
    return triton.compile(source, target=GPUTarget("cuda", architecture, 32), options={"num_warps": 4}).asm


@pytest.mark.parametrize("architecture", [80, 90])
@pytest.mark.parametrize("dtype", [0, 1, pytest.param(2, marks=pytest.mark.slow), 3], ids=["f32", "bf16", "f16", "f64"])
def test_the_kernels_compile_and_read_16_bytes_at_a_time(architecture, dtype):
    summary = compiled("summarize_chunks", architecture, DTYPE=dtype)
    assert f"sm_{architecture}" in summary["ptx"]
    assert dtype == 3 or "ld.global.v4.b32" in summary["ptx"]
    assert compiled("count_buckets", architecture, DTYPE=dtype)["cubin"]
    assert compiled("merge_chunks", architecture)["cubin"]
