"""Runs a benchmark on each device."""

import pytest
import torch

import fastsvdd

needs_gpu = pytest.mark.skipif(not fastsvdd.info()["cuda_available"], reason="needs a GPU")


def finished(work, device):
    """The work, and on a GPU the wait until it is done."""
    if device == "cpu":
        return work
    return lambda: (work(), torch.cuda.synchronize())


def captured(work):
    """The work's replay from a CUDA graph."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            work()
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph):
        work()
    return graph.replay
