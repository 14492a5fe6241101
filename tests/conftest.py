import os

import pytest
import torch
from hypothesis import settings

import fastsvdd
from fastsvdd.ops import native

settings.register_profile("quick", max_examples=40, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not fastsvdd.info()["cuda_available"]:
        pytest.skip("needs a GPU")
    return torch.device(request.param)


def pytest_configure(config):
    """With a build of FASTSVDD_CUDA=EMULATE, this sends every call that has CUDA code through that code."""
    if os.environ.get("FASTSVDD_TEST_EMULATED_CUDA"):
        assert native.module.has_cuda
        native.on_gpu = lambda device: True
        native.context = lambda device=native.CPU: (1, 0, 0, native.Scratch(device))
        settings.register_profile("emulated", settings.get_profile("quick"), max_examples=8)
        settings.load_profile("emulated")
