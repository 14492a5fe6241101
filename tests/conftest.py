import pytest
import torch
from hypothesis import settings

import fastsvdd

settings.register_profile("quick", max_examples=40, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not fastsvdd.info()["cuda_available"]:
        pytest.skip("needs a GPU")
    return torch.device(request.param)
