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

_QueueKey = tuple[str, int | None]
"""A kind of device, and the peer if the queue is a pair's."""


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
        self._queues: dict[_QueueKey, Queue] = {}
        self._connecting: dict[_QueueKey, threading.Lock] = {}
        self._eager_kinds: set[str] = set()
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
        queue = self._queues.get(("cuda", None))
        return queue and queue.device

    def connect_eagerly(self, device: torch.device) -> None:
        """Connects at creation, after which lone sends on such devices run in order with the other calls."""
        self._eager_kinds.add(self.queue(device).device.type)

    def queue(self, device: torch.device, peer: int | None = None) -> Queue:
        """The queue for a device, of all ranks or of this one and `peer`. Its first use waits for those ranks."""
        if self._process != os.getpid():
            raise dist.DistBackendError("oxccl: a forked process cannot use its parent's groups")
        if self._has_ended:
            raise dist.DistBackendError("oxccl: the group has been aborted or destroyed")
        key = (device.type, peer)
        if key not in self._queues:
            with self._connecting.setdefault(key, threading.Lock()):
                if key not in self._queues:
                    self._queues[key] = self._connect(device, peer)
        queue = self._queues[key]
        if device.type == "cuda" and queue.device != device:
            raise ValueError(f"this rank of the group is on {queue.device}, and cannot take tensors on {device}")
        return queue

    def _connect(self, device: torch.device, peer: int | None) -> Queue:
        if device.type == "cpu":
            return CpuQueue(self._join("cpu", None, peer), device)
        if device.type != "cuda":
            raise ValueError(f"oxccl takes CPU and CUDA tensors, not those on {device}")
        if torch.cuda.is_current_stream_capturing():
            first = "a group's first call" if peer is None else "a pair's first send or receive"
            raise dist.DistBackendError(f"oxccl: a graph cannot capture {first}: make one before")
        handling = error_handling()
        return CudaQueue(self._join("cuda", device.index, peer), device, handling)

    def _join(self, kind: str, gpu: int | None, peer: int | None) -> _native.Rank:
        members = list(range(self.size)) if peer is None else sorted([self.rank, peer])
        own, name = members.index(self.rank), "all" if peer is None else f"{members[0]}-{members[1]}"
        # Each rank deletes a key of its own, since a later group may get the same name and store.
        keys = [f"oxccl/{kind}/{name}/{rank}" for rank in members]
        if own == 0:
            self._store.multi_set(keys, [native(self._settings.unique_id)] * len(keys))
        try:
            self._store.wait([keys[own]], self._timeout)
        except RuntimeError as error:
            late = f"rank {members[0]} has not begun to {'use' if peer is None else 'send or receive'} {kind} tensors"
            raise dist.DistBackendError(f"oxccl: {late}: {error}") from None
        unique_id = self._store.get(keys[own])
        self._store.delete_key(keys[own])
        try:
            return native(_native.Rank, self._settings, unique_id, own, len(members), gpu)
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

    def submit_transfer(self, batch: Batch) -> dist.Work | None:
        """Submits one send or receive.

        As on NCCL, a lone one in a group that connects lazily runs on its pair's communicator. Programs count on it
        neither to wait for the other ranks nor to hold up the group's later calls.
        """
        [(sends, peer, address, size)] = batch.transfers
        if self.held is not None or batch.device.type in self._eager_kinds or peer == self.rank:
            return self.submit(batch, is_async=True)
        batch.transfers = [(sends, int(peer > self.rank), address, size)]
        return self.queue(batch.device, peer).submit(batch, is_async=True)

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
