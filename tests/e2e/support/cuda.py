"""NVIDIA's tools and headers, as installed with the tests."""

import importlib.metadata
import re
import subprocess

import pytest

from support.processes import BUILD, ROOT

needs_cuda = pytest.mark.skipif(
    not (BUILD / "libsfi_cuda.so").exists(), reason="this build has no CUDA back end"
)


def packaged_file(package, name):
    (found,) = (file for file in importlib.metadata.files(package) if file.match(name))
    return found.locate()


def cute_verdict(tmp_path):
    """Headers in `tmp_path` take the place of the project's."""
    include = packaged_file("nvidia-cutlass", "include/cute/layout.hpp").parents[1]
    cache = (BUILD / "CMakeCache.txt").read_text()
    nvcc = re.search(r"CUDAToolkit_NVCC_EXECUTABLE:\w+=(.*)", cache)[1]
    flags = [
        "-std=c++20",
        "--expt-relaxed-constexpr",
        "-w",
        "-I",
        include,
        "-I",
        tmp_path,
        "-I",
        ROOT,
    ]
    subprocess.run(
        [nvcc, *flags, ROOT / "tests/cuda/cute_layouts.cu", "-o", tmp_path / "a"], check=True
    )
    return subprocess.check_output(tmp_path / "a", text=True)
