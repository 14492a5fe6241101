"""The processes that fit one model together. An ordinary fit is a group of one."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from fastsvdd.runtime.native import own_gpu

if TYPE_CHECKING:
    from torch import Tensor

T = TypeVar("T")


class Group:
    """One process on its own. All ranks of a group must make the same calls in the same order."""

    rank = 0
    size = 1

    def gather(self, value: T) -> list[T]:
        """Every rank's value, in order of rank."""
        return [value]

    def sum(self, values: Tensor) -> Tensor:
        """The sum of every rank's tensor, with the same bits on each. It may overwrite ``values``."""
        return values

    def total(self, value: Any) -> Any:
        """The sum of every rank's value, for anything that can be added."""
        first, *others = self.gather(value)
        return sum(others, first)

    def join(self, values: np.ndarray) -> np.ndarray:
        """Every rank's array, end to end."""
        return values if self.size == 1 else np.concatenate(self.gather(values))

    def before(self, count: int) -> int:
        """The sum of the lower ranks' counts: where this rank's part of a joined array begins."""
        return sum(self.gather(count)[: self.rank])

    def together(self) -> AbstractContextManager[None]:
        """A block that fails on every rank if it fails on one."""
        return nullcontext()


class PeerError(RuntimeError):
    """Another process of the group failed."""


class ProcessGroup(Group):
    """torch.distributed's default group.

    Every exchange begins with a roll call of failures. A rank that fails answers the next roll call before it raises,
    wherever the others have got to, so nobody is left waiting for it.
    """

    def __init__(self, device: Any = None) -> None:
        """A group that has only NCCL exchanges values through ``device`` if it names a GPU, or else ``own_gpu``."""
        import torch
        import torch.distributed as dist

        if not dist.is_available() or not dist.is_initialized():
            raise RuntimeError(
                "distributed=True needs a process group. Start the program with torchrun, and call "
                "torch.distributed.init_process_group() before fit."
            )
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self._device = torch.device("cpu")
        if "cpu:" not in dist.get_backend_config():
            named = torch.device(device or "cuda")
            self._device = (
                named if named.type == "cuda" and named.index is not None else torch.device("cuda", own_gpu())
            )

    def gather(self, value: T) -> list[T]:
        self._raise_if_any_failed()
        return self._gather(value)

    def sum(self, values: Tensor) -> Tensor:
        import torch.distributed as dist

        total = values.to(self._device).contiguous()
        self._raise_if_any_failed()
        dist.all_reduce(total)
        return total.to(values.device)

    @contextmanager
    def together(self) -> Iterator[None]:
        try:
            yield
        except PeerError:
            raise
        except BaseException as error:
            self._roll_call(f"{type(error).__name__}: {error}")
            raise
        self._raise_if_any_failed()

    def _gather(self, value: Any) -> list[Any]:
        import torch
        import torch.distributed as dist

        values = [None] * self.size
        # NCCL sends objects through the current GPU.
        with torch.cuda.device(self._device) if self._device.type == "cuda" else nullcontext():
            dist.all_gather_object(values, value)
        return values

    def _roll_call(self, failure: str | None) -> list[str | None]:
        import torch
        import torch.distributed as dist

        failed = torch.tensor([int(failure is not None)], device=self._device)
        dist.all_reduce(failed)
        return self._gather(failure) if failed.item() else []

    def _raise_if_any_failed(self) -> None:
        for rank, failure in enumerate(self._roll_call(None)):
            if failure is not None:
                raise PeerError(f"The fit failed on rank {rank}. {failure}")
