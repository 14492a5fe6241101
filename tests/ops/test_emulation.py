"""The CUDA emulation catches faults that are planted in a copy of the real kernels."""

import platform
import shutil
import subprocess

import pytest

from tests.support import ROOT

pytestmark = [
    pytest.mark.heavy,
    pytest.mark.skipif(platform.machine() != "x86_64" or not shutil.which("g++"), reason="needs g++ on x86-64"),
]


EMULATION = ROOT / "tests/emulation"
COMPILE = ["g++", "-std=c++20", "-fsanitize=address", f"-I{EMULATION}"]


@pytest.fixture(scope="module")
def fibers(tmp_path_factory):
    path = tmp_path_factory.mktemp("emulation") / "fibers.o"
    subprocess.run([*COMPILE, f"-I{ROOT}/csrc", "-c", EMULATION / "fibers.cpp", "-o", path], check=True)
    return path


@pytest.mark.parametrize(
    ("file", "sound", "planted", "report"),
    [
        ("loss.cu", "", "", "right"),
        ("loss.cu", "distances[row] = distance;", "distances[row + 1] = distance;", "heap-buffer-overflow"),
        ("reduce.cuh", "__syncthreads();  // Every warp's part is written.", "", "wrong result"),
        ("runtime.cuh", "restore_(previous_);", "cudaSetDevice(0);", "a context on GPU 0"),
    ],
    ids=["sound", "wrong index", "missing barrier", "stray context"],
)
def test_a_planted_fault_is_caught(tmp_path, fibers, file, sound, planted, report):
    shutil.copytree(ROOT / "csrc", tmp_path / "csrc")
    source = tmp_path / "csrc/cuda" / file
    assert sound in source.read_text()
    source.write_text(source.read_text().replace(sound, planted))
    sources = ["-x", "c++", "-include", tmp_path / "csrc/cuda/loss.cu", EMULATION / "loss_check.cpp"]  # As one file.
    subprocess.run([*COMPILE, f"-I{tmp_path}/csrc", "-o", tmp_path / "check", fibers, *sources], check=True)
    result = subprocess.run(
        [tmp_path / "check"], capture_output=True, text=True, env={"ASAN_OPTIONS": "detect_leaks=0"}
    )
    assert report in result.stdout + result.stderr
    assert (result.returncode == 0) == (report == "right")
