"""What can be checked of `.ci/gpu`, and of the build's choice of compilers, without a GPU."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import fastsvdd
from fastsvdd.runtime import native
from tests.support import ROOT, run_python

OPTIONAL = (
    "PIL cvxpy faiss hypothesis matplotlib onnx onnxruntime onnxscript openpyxl pandas polars pyarrow pyod "
    "safetensors stumpy tqdm transformers"
)
HIDE = f"""
from importlib.machinery import FileFinder
find = FileFinder.find_spec
FileFinder.find_spec = lambda self, name, *rest: None if name in {OPTIONAL.split()} else find(self, name, *rest)
"""


def run_stages(folder, *stages, **environment):
    path = os.pathsep.join([str(folder), str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = os.environ | {"PATH": path, "RESULTS": str(folder)} | environment
    return subprocess.run([ROOT / ".ci/gpu", *stages], capture_output=True, text=True, env=environment)


def write_program(path, line):
    path.write_text(f"#!/bin/sh\n{line}\n")
    path.chmod(0o755)


@pytest.mark.heavy
def test_the_gpu_tests_are_collected_without_the_optional_packages(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(HIDE)
    # Hypothesis's own plugin is still listed as installed, though it can no longer be imported.
    result = run_stages(tmp_path, "collect", PYTHONPATH=str(tmp_path), PYTEST_ADDOPTS="-p no:hypothesispytest")
    assert result.returncode == 0, result.stdout[-5000:]
    for name in ("cuda_kernels", "loss_ops", "kernel_sum", "nearest_distance", "kernel_solver", "gpu", "devices"):
        assert f"/test_{name}.py::" in result.stdout
    assert re.search(r"SKIPPED.*needs pandas", result.stdout)


@pytest.mark.heavy
def test_a_failed_stage_does_not_stop_the_next(tmp_path):
    write_program(tmp_path / "compute-sanitizer", "exit 1")
    write_program(tmp_path / "python", "exit 0")
    assert run_stages(tmp_path, "memcheck", "operators").returncode == 1
    assert re.match(r"memcheck: FAILED.*\noperators: passed", (tmp_path / "summary.txt").read_text())


@pytest.mark.skipif(not os.environ.get("FASTSVDD_TEST_EMULATED_CUDA"), reason="needs the emulation")
def test_the_sanitizers_tests_launch_every_kernel(tmp_path):
    run_python("-m", "pytest", "-q", "tests/ops/test_cuda_kernels.py", FASTSVDD_TEST_LAUNCH_LOG=str(tmp_path / "log"))
    offsets = set((tmp_path / "log").read_text().split())
    launched = subprocess.check_output(["addr2line", "-fC", "-e", native.module.__file__, *offsets], text=True)
    sources = "".join(path.read_text() for path in (ROOT / "csrc/cuda").iterdir())
    kernels = set(re.findall(r"__global__ void\s+(?:__launch_bounds__\(.*?\)\s+)?(\w+)\(", sources))
    assert len(kernels) == sources.count("__global__")
    assert {name for name in kernels if f"::{name}<" not in launched} == {"nothing"}


def configure(folder, *options, **environment):
    if not shutil.which("cmake"):
        pytest.skip("needs CMake")
    directory = pytest.importorskip("pybind11").get_cmake_dir()
    command = [
        "cmake",
        "-S",
        ROOT,
        "-B",
        folder,
        f"-DPython_EXECUTABLE={sys.executable}",
        f"-Dpybind11_DIR={directory}",
    ]
    return subprocess.run([*command, *options], capture_output=True, text=True, env=os.environ | environment)


@pytest.mark.heavy
def test_an_nvcc_that_is_too_old_leaves_cuda_out_and_says_so(tmp_path):
    write_program(tmp_path / "nvcc", "echo \"nvcc fatal : Value 'c++20' is not defined for option 'std'\"; exit 1")
    settings = {"FASTSVDD_CUDA": "AUTO", "CUDACXX": str(tmp_path / "nvcc")}
    result = configure(tmp_path / "build", "-DCMAKE_EXPORT_COMPILE_COMMANDS=1", **settings)
    assert result.returncode == 0
    assert "without CUDA" in result.stderr
    commands = (tmp_path / "build/compile_commands.json").read_text()
    assert "nvcc 12.0 or later" in commands
    assert '.cu"' not in commands


@pytest.mark.heavy
@pytest.mark.skipif(sys.platform != "linux", reason="needs GCC")
def test_a_build_for_windows_without_clang_says_what_to_do(tmp_path):
    result = configure(tmp_path, "-DCMAKE_SYSTEM_NAME=Windows", "-DCMAKE_CXX_COMPILER_WORKS=1", CXX="g++")
    assert result.returncode == 1
    assert "needs clang for MinGW. MSVC and GCC cannot build it" in " ".join(result.stderr.split())


@pytest.mark.heavy
@pytest.mark.parametrize("script", ["gpu", "platforms", "sanitize"])
def test_the_files_that_a_script_names_exist(script):
    patterns = re.findall(r"\b(?:tests|benchmarks)/[\w/{},]+\.py", (ROOT / ".ci" / script).read_text())
    subprocess.run(["bash", "-c", f"ls {' '.join(patterns)}"], cwd=ROOT, check=True)


def test_a_gpu_that_cannot_load_the_kernels_is_not_available(monkeypatch):
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(native, "_WORKING_GPUS", set())
    monkeypatch.setattr(native.module, "has_cuda", True)
    monkeypatch.setattr(native.module, "device_obstacle", ["Update the driver.", ""].__getitem__, raising=False)
    about = fastsvdd.info()
    assert not about["cuda_available"]
    assert "GPU 0. Update the driver." in about["cuda_obstacle"]
    with pytest.raises(RuntimeError, match="Update the driver"):
        native.usable_device(torch.device("cuda", 0))
    native.usable_device(torch.device("cuda", 1))
