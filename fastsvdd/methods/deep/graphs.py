"""Replays a training step from a CUDA graph, because a small network's step is bound by its launches."""

import warnings
from collections import Counter
from collections.abc import Callable

import torch
from torch import Tensor

from fastsvdd.methods.deep.objectives import Batch, Share

TakeStep = Callable[[Batch, Share], Tensor]

_EAGER_STEPS = 3  # They create the optimiser's state and the libraries' workspaces, which a capture cannot.


class ReplayedStep:
    """Captures a graph for each size of batch. If the network cannot be captured, every step runs eagerly."""

    def __init__(self, take_step: TakeStep, device: str) -> None:
        self._take_step, self._device, self._side = take_step, device, torch.cuda.Stream(device)
        self._calls: Counter[Share] = Counter()
        self._graphs: dict[Share, tuple[torch.cuda.CUDAGraph, Batch, Tensor]] = {}
        self._capturable = True

    def __call__(self, batch: Batch, share: Share) -> Tensor:
        self._calls[share] += 1
        with torch.cuda.device(self._device):
            if self._capturable and self._calls[share] == _EAGER_STEPS + 1:
                self._capture(Batch(*(part.clone() for part in batch)), share)
            if self._capturable and self._calls[share] == _EAGER_STEPS:
                return self._watched(batch, share)
            if share not in self._graphs:
                return self._eagerly(batch, share)
            graph, captured, loss = self._graphs[share]
            for place, part in zip(captured, batch, strict=True):
                place.copy_(part)
            graph.replay()
            return loss

    def _eagerly(self, batch: Batch, share: Share) -> Tensor:
        """On the stream that will capture, as torch asks of a warm-up."""
        self._side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._side):
            loss = self._take_step(batch, share)
        torch.cuda.current_stream().wait_stream(self._side)
        return loss

    def _watched(self, batch: Batch, share: Share) -> Tensor:
        """An eager step that notices a wait for the device, since a failed capture can spoil torch's generator."""
        mode = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(record=True, action="always") as caught:
            torch.cuda.set_sync_debug_mode("warn")
            try:
                loss = self._eagerly(batch, share)
            finally:
                torch.cuda.set_sync_debug_mode(mode)
        self._capturable = not any("called a synchronizing" in str(warning.message) for warning in caught or ())
        return loss

    def _capture(self, batch: Batch, share: Share) -> None:
        graph = torch.cuda.CUDAGraph()
        try:
            # The outer block puts the stream back even when a failed capture does not.
            with (
                torch.cuda.stream(self._side),
                torch.cuda.graph(graph, stream=self._side, capture_error_mode="thread_local"),
            ):
                loss = self._take_step(batch, share)
        except RuntimeError:
            self._capturable = False
        else:
            self._graphs[share] = graph, batch, loss
