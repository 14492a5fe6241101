"""Takes training steps: natively for a dense network on the CPU, and otherwise through torch, on any device."""

import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from fastsvdd import ops
from fastsvdd.core.prepared import PreparedRows
from fastsvdd.data.rows import ArrayRows, Rows
from fastsvdd.data.training import Training
from fastsvdd.methods.deep.loop import Schedule, Steps
from fastsvdd.methods.deep.networks import set_training
from fastsvdd.methods.deep.scorer import packed
from fastsvdd.nn.layers import BranchedNetwork
from fastsvdd.nn.loss import SVDDLoss
from fastsvdd.runtime import native
from fastsvdd.runtime.array_ops import CHUNK_VALUES, SLOPE
from fastsvdd.runtime.distributed import Group
from fastsvdd.runtime.files import State
from fastsvdd.runtime.native import CPU
from fastsvdd.runtime.reporting import Advance
from fastsvdd.runtime.torch_settings import outputs_of

_EPSILON = 1e-6  # Deep SAD's.

_MOST_VALUES_STORED = 1 << 27  # Half a gigabyte.

_PRODUCTS_PER_CALL = 1 << 31  # Forward. That is about a tenth of a second, so that Ctrl-C acts soon.
_MOST_STEPS_AT_ONCE = 1000  # A GPU is waited for only this seldom.

_EAGER_STEPS = 3  # They create the optimiser's state and the libraries' workspaces, which a capture cannot.


class Batch(NamedTuple):
    """Rows as the trained branch sees them."""

    inputs: Tensor
    offsets: Tensor  # What φ subtracts from that branch's outputs. Training never changes it.

    def take(self, index: np.ndarray) -> "Batch":
        positions = torch.from_numpy(index).to(self.inputs.device, non_blocking=True)
        return Batch(*(part.index_select(0, positions) for part in self))


Step = Callable[[Batch], Tensor]  # Trains on a batch, and returns its loss.


def batch_for(network: nn.Module, rows: Tensor) -> Batch:
    """Prepared rows, through the parts of the network that are not trained."""
    if not isinstance(network, BranchedNetwork):
        return Batch(rows, rows.new_zeros(len(rows), 1))
    inputs = network.front(rows)
    width = network.trained[-1].out_features
    return Batch(inputs, outputs_of(network.frozen, inputs) if len(rows) else rows.new_empty(0, width))


class StreamedRows(Rows):
    """Whichever rows it is asked for, it gives as many of the next ones. Each of the ``pieces`` is shuffled."""

    in_memory = False

    def __init__(self, pieces: Iterator[np.ndarray], training: Training, rows_in_pass: int) -> None:
        self.shape, self._schema = (rows_in_pass, *training.rows.shape[1:]), training.schema
        self._rows = chain.from_iterable(map(training.sampler.permutation, pieces))

    def take(self, selection: Any) -> np.ndarray:
        values = np.reshape([*islice(self._rows, len(selection))], (-1, *self.shape[1:]))
        self._schema.require_finite(ArrayRows(values))
        return values


class TrainingRows:
    """Rows of modest size are prepared and converted once, and others each time that they are read."""

    def __init__(self, rows: PreparedRows, convert: Callable[[Tensor], Batch], rows_to_read: int) -> None:
        self._rows, self._convert, source = rows, convert, rows.training.rows
        self.stored: Batch | None = None
        if not (source.in_memory and 0 < len(rows) <= rows_to_read):
            return
        first = self.take(np.zeros(1, np.int64))
        if len(rows) * sum(part.numel() for part in first) <= _MOST_VALUES_STORED:
            self.stored = Batch(*(part.new_empty(len(rows), *part.shape[1:]) for part in first))
            for chunk in source.chunks():
                for whole, part in zip(self.stored, convert(rows.inputs(chunk)), strict=True):
                    whole[chunk] = part

    def take(self, index: np.ndarray) -> Batch:
        return self._convert(self._rows.inputs(index)) if self.stored is None else self.stored.take(index)


def arrays_of(network: nn.Module) -> State:
    """A copy of the network's ``state_dict``."""
    return {name: value.numpy(force=True).copy() for name, value in network.state_dict().items()}


class NativeTrainer:
    """Trains a built-in dense network in place, with many steps of Adam to a native call.

    The frozen branch's output plus c is a centre of its own for each row.
    """

    def __init__(self, network: Any, loss: SVDDLoss, rows: PreparedRows, schedule: Schedule, decay: float) -> None:
        frozen, weights = packed(arrays_of(network.frozen)), list(network.trained.parameters())

        def convert(rows: Tensor) -> Batch:  # Unlike `batch_for`, it gives a row the same bits in any batch.
            inputs = network.front(rows)
            return Batch(network.trained[0](inputs), torch.from_numpy(frozen.outputs(inputs.numpy())).add_(loss.center))

        self._rows, self._decay = TrainingRows(rows, convert, schedule.rows_to_read), decay
        self._nu = loss.nu if loss.objective == "soft-boundary" else 0
        self._layers = [np.zeros((3, *weight.shape), np.float32) for weight in weights]  # With Adam's two moments.
        for layer, weight in zip(self._layers, weights, strict=True):
            weight.data = torch.from_numpy(layer[0]).copy_(weight.data)
        products, values = sum(map(torch.numel, weights)), weights[0].shape[1] + len(loss.center)
        rows_per_call = min(_PRODUCTS_PER_CALL // products, 2 * CHUNK_VALUES // values)
        self.steps_at_once = min(1 + rows_per_call // schedule.batch, _MOST_STEPS_AT_ONCE)

    def run(self, steps: Steps, advance: Advance) -> np.ndarray:
        """Takes the steps, and returns the loss of each."""
        batch, order = self._rows.stored, steps.order
        if batch is None:
            batch, order = self._rows.take(order), np.arange(len(order))
        settings = self._nu, SLOPE, steps.learning_rate, self._decay, steps.taken_before, native.threads()
        losses = native.module.train_dense(self._layers, *map(Tensor.numpy, batch), order, steps.starts, *settings)
        advance(len(losses))
        return losses


class DeepSadPenalty:
    """Deep SAD: each known anomaly contributes η/(d + ε). Every batch holds some, weighted by their share of all rows.

    All ranks hold all anomalies, and draw the same ones.
    """

    def __init__(self, anomalies: Batch, eta: float, training: Training, batch: int) -> None:
        self._anomalies, self._eta, self._rng = anomalies, eta, training.shared_generator()
        self._count, self._rank = len(anomalies.inputs), training.ranks.rank
        self._share = self._count / (training.total + self._count)
        self._per_batch = min(self._count, max(8, round(batch * self._share)))

    def appended_to(self, batch: Batch) -> Batch:
        drawn = self._anomalies.take(self._rng.choice(self._count, self._per_batch, replace=False))
        return Batch(*map(torch.cat, zip(batch, drawn, strict=True)))

    def loss(self, normal_loss: Tensor, distances: Tensor) -> Tensor:
        """The whole loss, given that of the normal rows and the anomalies' squared distances."""
        penalty = (1 / (distances + _EPSILON)).mean()
        penalty = penalty.detach() if self._rank else penalty  # The group counts its gradient once.
        return (1 - self._share) * normal_loss + self._share * self._eta * penalty


class TorchTrainer:
    """Trains any module in place, to minimise ``loss`` of its outputs less the batch's offsets.

    Over a group of processes, the ranks' gradients add up to that of the whole batch.
    """

    steps_at_once = _MOST_STEPS_AT_ONCE

    def __init__(
        self,
        network: nn.Module,
        loss: SVDDLoss,
        rows: TrainingRows,
        decay: float,
        training: Training,
        anomalies: DeepSadPenalty | None = None,
    ) -> None:
        self._network, self._loss, self._rows, self._anomalies = network, loss, rows, anomalies
        self._group, device = training.ranks, training.device
        self._parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
        if not self._parameters:
            raise ValueError("The network has no weights to train. For a frozen one, use FastSVDD(backbone=...).")
        self._graphs = StepGraphs(device) if device != CPU and self._group.size == 1 else None
        self._rate = torch.zeros((), dtype=torch.float32, device=device)  # A graph reads it from the device.
        self._optimizer = torch.optim.Adam(
            self._parameters, self._rate, weight_decay=decay, fused=True, capturable=bool(self._graphs)
        )

    def run(self, steps: Steps, advance: Advance) -> np.ndarray:
        """Takes the steps, and returns the loss of each."""
        losses = self._rate.new_empty(len(steps.sizes))
        self._rate.fill_(steps.learning_rate)
        set_training(self._network)
        for number, index in enumerate(np.split(steps.order, steps.starts[1:-1])):
            batch, step = self._rows.take(index), partial(self._take_step, steps.sizes[number].tolist())
            batch = self._anomalies.appended_to(batch) if self._anomalies else batch
            losses[number] = self._graphs.run(step, batch) if self._graphs else step(batch)
            advance(1)
        return losses.numpy(force=True)

    def _take_step(self, sizes: list[int], batch: Batch) -> Tensor:
        """``sizes`` are every rank's number of normal rows. Any further rows of the batch are known anomalies."""
        self._optimizer.zero_grad()
        (inputs, offsets), center, normal = batch, self._loss.center, sizes[self._group.rank]
        outputs = inputs.new_empty(0, len(center))
        if len(inputs):
            outputs = self._network(inputs).reshape(len(inputs), -1) - offsets
        loss = self._loss(_whole_batch(outputs[:normal], sizes, self._group))
        if self._anomalies:
            loss = self._anomalies.loss(loss, ops.squared_distance(outputs[normal:], center))
        if loss.requires_grad:  # It does not on a rank without rows in this step.
            loss.backward()
        if self._group.size > 1:
            _add_up_gradients(self._parameters, self._group)
        self._optimizer.step()
        return loss.detach()


def _whole_batch(mine: Tensor, sizes: list[int], group: Group) -> Tensor:
    """Every rank's outputs in order. Gradients flow to this rank's alone."""
    if group.size == 1:
        return mine
    padded = functional.pad(mine, (0, 0, sum(sizes[: group.rank]), sum(sizes[group.rank + 1 :])))
    return group.sum(padded.detach().clone()) + (padded - padded.detach())


def _add_up_gradients(parameters: list[nn.Parameter], group: Group) -> None:
    parts = [torch.zeros_like(parameter) if parameter.grad is None else parameter.grad for parameter in parameters]
    total = group.sum(torch.cat([part.reshape(-1) for part in parts]))
    for parameter, gradient in zip(parameters, total.split([part.numel() for part in parts]), strict=True):
        parameter.grad = torch.empty_like(parameter).copy_(gradient.view(parameter.shape))


class StepGraphs:
    """Replays training steps from CUDA graphs, because a small network's step is bound by its launches.

    There is a graph for each size of batch. If the network cannot be captured, every step runs eagerly.

    This must never hold the step, which holds the trainer. In that cycle the graphs would live until the garbage
    collector ran, and freeing one during a later fit's capture spoils that capture.
    """

    def __init__(self, device: str) -> None:
        self._device, self._side = device, torch.cuda.Stream(device)
        self._calls: Counter[int] = Counter()
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, Batch, Tensor]] = {}
        self._capturable = True

    def run(self, step: Step, batch: Batch) -> Tensor:
        size = len(batch.inputs)
        self._calls[size] += 1
        with torch.cuda.device(self._device):
            if self._capturable and self._calls[size] == _EAGER_STEPS + 1:
                self._capture(step, Batch(*(part.clone() for part in batch)))
            if self._capturable and self._calls[size] == _EAGER_STEPS:
                return self._watched(step, batch)
            if size not in self._graphs:
                return self._eagerly(step, batch)
            graph, captured, loss = self._graphs[size]
            for place, part in zip(captured, batch, strict=True):
                place.copy_(part)
            graph.replay()
            return loss

    def _eagerly(self, step: Step, batch: Batch) -> Tensor:
        """On the stream that will capture, as torch asks of a warm-up."""
        self._side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._side):
            loss = step(batch)
        torch.cuda.current_stream().wait_stream(self._side)
        return loss

    def _watched(self, step: Step, batch: Batch) -> Tensor:
        """An eager step that notices a wait for the device, since a failed capture can spoil torch's generator."""
        mode = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(record=True, action="always") as caught:
            torch.cuda.set_sync_debug_mode("warn")
            try:
                loss = self._eagerly(step, batch)
            finally:
                torch.cuda.set_sync_debug_mode(mode)
        self._capturable = not any("called a synchronizing" in str(warning.message) for warning in caught or ())
        return loss

    def _capture(self, step: Step, batch: Batch) -> None:
        graph = torch.cuda.CUDAGraph()
        try:
            # The outer block puts the stream back even when a failed capture does not.
            with (
                torch.cuda.stream(self._side),
                torch.cuda.graph(graph, stream=self._side, capture_error_mode="thread_local"),
            ):
                loss = step(batch)
        except RuntimeError:
            self._capturable = False
        else:
            self._graphs[len(batch.inputs)] = graph, batch, loss
