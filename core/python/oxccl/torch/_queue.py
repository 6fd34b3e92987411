"""What the queues of CPU and CUDA tensors have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from datetime import timedelta
from typing import NoReturn, ParamSpec, TypeVar

import torch
import torch.distributed as dist

from oxccl import _native
from oxccl.torch._batch import Batch

P = ParamSpec("P")
T = TypeVar("T")


def native(function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Calls the library, and raises its failures as PyTorch's backends do."""
    try:
        return function(*args, **kwargs)
    except RuntimeError as error:
        raise dist.DistBackendError(f"oxccl: {error}") from None


def seconds(timeout: timedelta | None) -> float | None:
    """PyTorch gives 0 or less for no timeout."""
    return timeout.total_seconds() if timeout and timeout > timedelta(0) else None


class Queue(ABC):
    """A group's rank on one device. It runs batches in the order in which they come."""

    def __init__(self, rank: _native.Rank, device: torch.device) -> None:
        self.rank = rank
        self.device = device

    @abstractmethod
    def submit(self, batch: Batch, *, is_async: bool, is_barrier: bool = False) -> dist.Work | None:
        """Starts a batch. Unless it is async, what the caller does next follows it, and there is no work."""

    @abstractmethod
    def close(self) -> None:
        """Waits for all batches, and ends the rank."""

    def abort(self) -> None:
        """Fails the batches that are left, and ends the rank."""
        self.rank.abort()

    def leave(self) -> None:
        """Gets ready for the end of the process."""
        self.rank.leave()

    def time_out(self, limit: float) -> NoReturn:
        """Aborts, since a call that is left to run could still write to its tensors."""
        self.abort()
        raise dist.DistBackendError(f"oxccl: a call has not ended within {limit:g} s, so the group is aborted")
