"""One rank's state in one group: its communicators, and the calls that are being coalesced."""

import atexit
import os
import threading
from collections.abc import Iterable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from oxccl import _native
from oxccl._schedule import FilePath, Schedule, load
from oxccl.torch._batch import Batch
from oxccl.torch._cpu import CpuQueue
from oxccl.torch._cuda import CudaQueue, error_handling
from oxccl.torch._queue import Queue, native
from oxccl.torch._untraced import untraced


class Options:
    """A group's `pg_options`. All of its ranks must give the same.

    The first of the `schedules`, which may be files, that matches a call serves it. Then come those that the
    environment names, and the built-ins.
    """

    def __init__(self, schedules: Iterable[Schedule | FilePath] = ()) -> None:
        if isinstance(schedules, str | bytes | os.PathLike | Schedule):
            raise TypeError("schedules must be a list, even of one")
        self.schedules = tuple(it if isinstance(it, Schedule) else load(it) for it in schedules)


@untraced
class HeldWork(dist.Work):  # type: ignore[misc, unused-ignore]
    """The work of a coalesced call, which stands for that of all once they are launched."""

    def __init__(self) -> None:
        super().__init__()
        self.launched: Any = None

    def _work(self) -> Any:
        if self.launched is None:
            raise dist.DistBackendError("oxccl: the call is coalesced with others, and they have not been launched")
        return self.launched

    def is_completed(self) -> bool:
        return self.launched is not None and bool(self.launched.is_completed())

    def is_success(self) -> bool:
        return self.launched is not None and bool(self.launched.is_success())

    def synchronize(self) -> None:
        self._work().synchronize()

    block_current_stream = synchronize

    def result(self) -> list[Tensor]:
        return list(self._work().result())

    def wait(self, timeout: timedelta | None = None) -> bool:
        return bool(self._work().wait(timeout))

    def get_future(self) -> "Future[list[Tensor]]":
        return self._work().get_future()


class Group:
    def __init__(self, name: str, store: dist.Store, rank: int, size: int, timeout: timedelta, options: Options):
        self.rank, self.size = rank, size
        self._store, self._timeout = store, timeout
        self._settings = _native.Settings(name, timeout, [it._verified for it in options.schedules])
        self._queues: dict[str, Queue] = {}
        self._connecting = threading.Lock()
        self._has_ended = False
        self.backend: object = None
        """Kept for as long as the group, since PyTorch's debug wrapper holds only its C++ half."""
        self.collectives = 0
        """How many batches have had one."""
        self._process = os.getpid()
        self.held: list[Batch] | None = None
        """The calls since coalescing began."""
        self._held_work = HeldWork()
        atexit.register(self._leave)

    def gpu(self) -> torch.device | None:
        return self._queues["cuda"].device if "cuda" in self._queues else None

    def queue(self, device: torch.device) -> Queue:
        """The queue for a device. The first use of each kind of device waits for all ranks."""
        if self._process != os.getpid():
            raise dist.DistBackendError("oxccl: a forked process cannot use its parent's groups")
        if self._has_ended:
            raise dist.DistBackendError("oxccl: the group has been aborted or destroyed")
        if device.type not in self._queues:
            with self._connecting:
                if device.type not in self._queues:
                    self._queues[device.type] = self._connect(device)
        queue = self._queues[device.type]
        if device.type == "cuda" and queue.device != device:
            raise ValueError(f"this rank of the group is on {queue.device}, and cannot take tensors on {device}")
        return queue

    def _connect(self, device: torch.device) -> Queue:
        if device.type == "cpu":
            return CpuQueue(self._join("cpu", None), device)
        if device.type != "cuda":
            raise ValueError(f"oxccl takes CPU and CUDA tensors, not those on {device}")
        if torch.cuda.is_current_stream_capturing():
            raise dist.DistBackendError("oxccl: a graph cannot capture a group's first call: make one before")
        handling = error_handling()
        return CudaQueue(self._join("cuda", device.index), device, handling)

    def _join(self, kind: str, gpu: int | None) -> _native.Rank:
        # Each rank deletes a key of its own, since a later group may get the same name and store.
        keys = [f"oxccl/{kind}/{rank}" for rank in range(self.size)]
        if self.rank == 0:
            self._store.multi_set(keys, [native(self._settings.unique_id)] * self.size)
        try:
            self._store.wait([keys[self.rank]], self._timeout)
        except RuntimeError as error:
            raise dist.DistBackendError(f"oxccl: rank 0 has not begun to use {kind} tensors: {error}") from None
        unique_id = self._store.get(keys[self.rank])
        self._store.delete_key(keys[self.rank])
        try:
            return native(_native.Rank, self._settings, unique_id, self.rank, self.size, gpu)
        except BaseException as error:
            # The others may count this rank as joined or as failed, so a second try would not match theirs.
            self.abort()
            if isinstance(error, ValueError):
                # Timing decides whether a rank finds that the ranks differ, or hears of it as a peer's failure.
                raise dist.DistBackendError(f"oxccl: {error}") from None
            raise

    def submit(self, batch: Batch, *, is_async: bool, is_barrier: bool = False) -> dist.Work | None:
        if self.held is None:
            self.collectives += bool(batch.calls)
            return self.queue(batch.device).submit(batch, is_async=is_async, is_barrier=is_barrier)
        self.held.append(batch)
        return self._held_work if is_async else None

    def start_coalescing(self) -> None:
        self.held, self._held_work = [], HeldWork()

    def end_coalescing(self) -> dist.Work | None:
        batches, self.held = self.held, None
        if not batches:
            return None
        for other in batches[1:]:
            batches[0].extend(other)
        self._held_work.launched = self.submit(batches[0], is_async=True)
        work, self._held_work = self._held_work.launched, HeldWork()
        return work

    def _end(self) -> list[Queue]:
        self._has_ended = True
        return list(self._queues.values()) if self._process == os.getpid() else []

    def abort(self) -> None:
        for queue in self._end():
            queue.abort()
        atexit.unregister(self._leave)

    def shutdown(self) -> None:
        for queue in self._end():
            queue.close()
        atexit.unregister(self._leave)

    def _leave(self) -> None:
        """Many programs end without destroying their groups, which their peers must not take for a crash."""
        for queue in self._end():
            queue.leave()
