"""A stand-in for CUDA devices, so that the Python which is particular to a GPU can be tested without one.

Tensors live on the CPU, but their storage is tagged with a GPU's index, and they report that device. An operation
raises where CUDA would on mixed devices, and every copy between the host and a device is counted. The native calls
run their CPU code on the same memory. Streams do nothing, and no graph can be captured.
"""

import ctypes
from contextlib import ExitStack, contextmanager, nullcontext
from unittest import mock

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from fastsvdd.runtime import native
from fastsvdd.runtime.array_ops import KINDS, Centers, Expansion, KernelFunction

GPUS = 2
TO_HOST = {"item", "tolist", "equal", "allclose", "__bool__", "__float__", "__int__", "__index__", "__contains__"}
SIZE_DEPENDS_ON_VALUES = {"nonzero", "masked_select", "unique", "unique_consecutive", "bincount"}
MAY_MIX = {"copy_", "data", "_has_compatible_shallow_copy_type", "expand_as", "view_as", "reshape_as", "_parse_to"}
FROM_HOST_VALUES = {"tensor", "as_tensor", "asarray", "new_tensor"}


def index_of(tensor):
    """The GPU that holds the tensor, or None for the host."""
    return getattr(tensor.untyped_storage(), "stand_in", None)


def placed(result, index):
    for tensor in tree_leaves(result):
        if isinstance(tensor, Tensor) and index is not None and not tensor.is_meta:
            tensor.untyped_storage().stand_in = index
    return result


class StandInDevice(TorchFunctionMode):
    """``uploads`` and ``downloads`` list the bytes of each copy. ``used`` holds the GPUs that computed anything."""

    def __init__(self):
        super().__init__()
        self.current, self.uploads, self.downloads, self.used = 0, [], [], set()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "")
        name = func.__self__.__name__ if name in ("__get__", "__set__") else name
        tensors = [value for value in tree_leaves((args, kwargs)) if isinstance(value, Tensor)]
        gpus = {index_of(tensor) for tensor in tensors} - {None}
        if name in ("to", "cpu", "cuda"):
            return self._moved(name, *args, **kwargs)
        if kwargs.get("device") is not None:
            return self._made(func, name, args, kwargs)
        if not gpus:
            return func(*args, **kwargs)

        index = index_of(tensors[0])
        reports = {"is_cuda": True, "is_cpu": False, "get_device": index, "device": torch.device("cuda", index)}
        if name in reports:
            return reports[name]
        if name in ("numpy", "__array__"):
            if not kwargs.get("force"):
                raise TypeError("can't convert a cuda tensor to numpy. Use Tensor.cpu() first.")
            return self._moved("cpu", args[0].detach()).numpy()
        self._check(name, args, kwargs, tensors, gpus)
        result = func(*args, **kwargs)
        self.used |= gpus
        return result if name == "copy_" else placed(result, index if index is not None else min(gpus))

    def _check(self, name, args, kwargs, tensors, gpus):
        on_host = [tensor for tensor in tensors if index_of(tensor) is None and tensor.dim()]
        on_host += [value for value in tree_leaves((args, kwargs)) if isinstance(value, np.ndarray)]
        into_host = index_of(tensors[0]) is None
        if name == "copy_" or (name == "__setitem__" and into_host and index_of(args[2]) is not None):
            self._count(args[-1 if name == "__setitem__" else 1], index_of(args[0]))
        elif name in ("__getitem__", "__setitem__", *FROM_HOST_VALUES) and not into_host:
            self.uploads += [value.nbytes for value in on_host]
        elif name not in MAY_MIX and (
            on_host or len(gpus) > 1 or (into_host and name.endswith("_") and name[0] != "_")
        ):
            raise RuntimeError(f"Expected all tensors to be on the same device, in {name}")
        if kwargs.get("generator") is not None:
            raise RuntimeError(f"Expected a 'cuda' device type for generator, in {name}")
        if name in ("matmul", "__matmul__", "mm", "bmm", "addmm") and not tensors[0].is_floating_point():
            raise RuntimeError(f"{name} is not implemented for integers on CUDA")

        is_masked = name == "__getitem__" and any(tensor.dtype == torch.bool for tensor in tensors[1:])
        if name in TO_HOST | SIZE_DEPENDS_ON_VALUES or is_masked:
            self.downloads.append(tensors[0].nbytes if name == "tolist" else 8)
        varies = (
            (name in ("median", "nanmedian") and len(args) + len(kwargs) > 1)
            or (name == "cumsum" and tensors[0].is_floating_point())
            or (name == "bincount" and len(tensors) > 1)
            or (name == "interpolate" and kwargs.get("mode", "nearest") != "nearest" and tensors[0].requires_grad)
            or name == "histc"
        )
        if varies and torch.are_deterministic_algorithms_enabled():
            raise RuntimeError(f"{name} does not have a deterministic implementation on CUDA")

    def _index(self, device):
        device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
        return None if device.type != "cuda" else self.current if device.index is None else device.index

    def _count(self, tensor, to):
        if (index_of(tensor) is None) != (to is None):
            (self.downloads if to is None else self.uploads).append(tensor.nbytes)

    def _moved(self, name, tensor, *args, **kwargs):
        copy = kwargs.pop("copy", False)
        device, dtype, _, layout = torch._C._nn._parse_to(*args, **kwargs) if name == "to" else (name, *[None] * 3)
        if device is not None and torch.device(device).type == "meta":
            return tensor.to(*args, **kwargs)
        to = index_of(tensor) if device is None else self._index(args[0] if name == "cuda" and args else device)
        to = index_of(args[0]) if args and isinstance(args[0], Tensor) else to
        result = tensor.to(
            dtype=dtype, memory_format=layout or torch.preserve_format, copy=copy or to != index_of(tensor)
        )
        if (index_of(tensor) is None) != (to is None):  # A blocking copy converts on the host, whichever way it goes.
            (self.downloads if to is None else self.uploads).append(tensor.nbytes if to is None else result.nbytes)
        return placed(result, to)

    def _made(self, func, name, args, kwargs):
        to = self._index(kwargs["device"])
        if to is not None and kwargs.get("generator") is not None:
            raise RuntimeError(f"Expected a 'cuda' device type for generator, in {name}")
        result = func(*args, **(kwargs if to is None else kwargs | {"device": "cpu"}))
        if name not in FROM_HOST_VALUES or result.is_meta:
            return placed(result, to)
        source = args[name == "new_tensor"]
        return self._moved(
            "to", placed(result, index_of(source) if isinstance(source, Tensor) else None), kwargs["device"]
        )

    @contextmanager
    def on(self, device):
        before, self.current = self.current, self._index(device)
        try:
            yield
        finally:
            self.current = before


def array_at(dtype, address, *shape):
    dtype = np.dtype({0: "float32", 1: "float64"}.get(dtype, dtype))
    memory = (ctypes.c_char * (dtype.itemsize * int(np.prod(shape)))).from_address(address) if address else b""
    return np.frombuffer(memory, dtype).reshape(shape)


def device_coordinates(from_dtype, rows, function, origin, dtype, to, _):
    values = array_at(from_dtype, *rows)
    if KINDS[function[0]] == "rbf":
        values = (values - array_at(1, origin, rows[2])) * np.sqrt(function[1] / np.log(2))
    array_at(dtype, to, *rows[1:])[:] = values


def device_sums(pairs, weights, function, ranges, results, _):
    queries, support = (array_at(pairs[0], *matrix) for matrix in pairs[1:3])
    function, origin = KernelFunction(KINDS[function[0]], *function[1:]), np.zeros(support.shape[1])
    expansion = Expansion(support, array_at(1, weights, len(support)), function, origin, False, ranges is not None)
    if len(queries):
        array_at(1, results, len(queries))[:] = expansion(queries, ranges and array_at("int64", *ranges))


def device_nearest(pairs, distances, indices, _):
    queries, centers = (array_at(pairs[0], *matrix) for matrix in pairs[1:3])
    if len(queries):
        array_at(1, distances, len(queries))[:] = Centers(centers).distances(queries)


@contextmanager
def stand_in_device():
    """Within the block there are two GPUs, `cuda:0` and `cuda:1`."""
    mode, group = StandInDevice(), torch._C._group_tensors_by_device_and_dtype

    def grouped(lists, *rest):  # The optimisers ask C++ where their tensors are.
        return {(parts[0][0][0].device, dtype): parts for (_, dtype), parts in group(lists, *rest).items()}

    of_cuda = {
        "current_device": lambda: mode.current,
        "device_count": lambda: GPUS,
        "device": mode.on,
        "default_generators": [torch.Generator() for _ in range(GPUS)],
        "get_rng_state": lambda *_: None,
        "set_rng_state": lambda *_: None,
        "is_current_stream_capturing": lambda: False,
        "stream": lambda _: nullcontext(),
        "graph": mock.Mock(side_effect=RuntimeError("The stand-in cannot capture a graph.")),
        **dict.fromkeys(("Stream", "CUDAGraph", "current_stream", "synchronize"), mock.Mock()),
        **dict.fromkeys(("get_sync_debug_mode", "set_sync_debug_mode"), mock.Mock()),
    }
    of_module = (device_coordinates, device_sums, device_nearest)
    with ExitStack() as stack:
        for owner, replacements in [
            (torch.cuda, of_cuda),
            (torch._C, {"_group_tensors_by_device_and_dtype": grouped}),
            (native, {"cuda_obstacle": lambda *_: None, "context": lambda *_: (1, -1, 0, 0)}),
            (native.module, {function.__name__: function for function in of_module}),
        ]:
            stack.enter_context(mock.patch.multiple(owner, create=True, **replacements))
        yield stack.enter_context(mode)
