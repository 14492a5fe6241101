import gc
import os
import signal

import pytest
import torch
from hypothesis import settings

import fastsvdd
from fastsvdd.cli import main
from fastsvdd.runtime import native

settings.register_profile("quick", max_examples=40, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")
# A job that a shell starts in the background ignores SIGINT, and the tests of Ctrl-C would never end.
signal.signal(signal.SIGINT, signal.default_int_handler)
# For a few small graphs, torch.compile would spend most of its time on probing the compiler and starting workers.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not fastsvdd.info()["cuda_available"]:
        pytest.skip("needs a GPU")
    return torch.device(request.param)


@pytest.fixture
def run(tmp_path, monkeypatch, capfd):
    """Runs a command in a folder that holds healthy.csv, week.csv and a model of the former."""
    from tests.command_line import HEALTHY, WEEK

    def command(line, status=0):
        assert main(line.split() if isinstance(line, str) else line) == status, capfd.readouterr().err
        printed = capfd.readouterr()
        assert not status or len(printed.err.splitlines()) == 1
        return printed

    monkeypatch.chdir(tmp_path)
    HEALTHY.to_csv("healthy.csv", index=False)
    WEEK.to_csv("week.csv", index=False)
    command.report = command("fit healthy.csv -o model --set width=64").out
    return command


def pytest_configure(config):
    """With a build of FASTSVDD_CUDA=EMULATE, this sends every call that has CUDA code through that code."""
    if os.environ.get("FASTSVDD_TEST_EMULATED_CUDA"):
        assert native.module.has_cuda
        native.on_gpu = lambda device: True
        native.context = lambda device=native.CPU: (1, 0, 0, native.Scratch(device))
        settings.register_profile("emulated", settings.get_profile("quick"), max_examples=8)
        settings.load_profile("emulated")


def pytest_collection_finish():
    """Spares each full garbage collection the walk through all that has been imported."""
    gc.freeze()
