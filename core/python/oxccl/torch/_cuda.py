"""Runs batches of CUDA tensors, with the stream semantics of PyTorch's NCCL backend.

A blocking call goes to the current stream. An async one goes to the group's stream, behind what is on the current one,
and its `wait` puts the current stream behind it. Neither waits on the host, so a graph can capture both.
"""

import os
import time
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from oxccl import _native
from oxccl.torch._batch import Batch, copy
from oxccl.torch._queue import Queue, native, seconds
from oxccl.torch._untraced import untraced

_POLL_SECONDS = 50e-6
_TRUE = ("1", "y", "yes", "t", "true")


def error_handling() -> str:
    """What a failure leads to, as for NCCL: 0 nothing, 2 an abort, and 1 or 3 the end of the process."""
    handling = os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING", "").strip() or "3"
    if handling not in ("0", "1", "2", "3"):
        raise ValueError(f"TORCH_NCCL_ASYNC_ERROR_HANDLING must be 0, 1, 2 or 3, not {handling!r}")
    return handling


@untraced
class CudaWork(dist.Work):  # type: ignore[misc, unused-ignore]
    """The work of a batch that was issued from the stream `origin`, and runs on the group's.

    The allocator hands a tensor's memory out again as soon as it is dropped, for use on the stream that made it. So the
    work keeps the tensors until `origin` has waited for it. `record_stream` would hold the memory back until the GPU
    has caught up, and in a graph to the end of the capture, so it serves only where `origin` never waits.
    """

    def __init__(self, owner: "CudaQueue", batch: Batch, origin: torch.cuda.Stream, blocks_host: bool) -> None:
        super().__init__()
        self._owner = owner
        self._kept = batch.tensors
        self._results = batch.results
        self._origin = origin
        self._blocks_host = blocks_host
        self.event = torch.cuda.Event()

    def __del__(self) -> None:
        self._leave_to_allocator()

    def _leave_to_allocator(self) -> None:
        for tensor in self._kept:
            tensor.record_stream(self._owner.stream)
        self._kept = []

    def is_completed(self) -> bool:
        # An abort lets the event pass too, so the status must be read after it.
        has_passed = bool(self.event.query())
        self._owner.check()
        return has_passed

    def is_success(self) -> bool:
        try:
            return self.is_completed()
        except dist.DistBackendError:
            return False

    def synchronize(self) -> None:
        self._owner.check()
        current = torch.cuda.current_stream(self._owner.device)
        current.wait_event(self.event)
        if current == self._origin:
            self._kept = []
        self._leave_to_allocator()

    block_current_stream = synchronize

    def wait(self, timeout: timedelta | None = None) -> bool:
        self.synchronize()
        limit, start = seconds(timeout), time.monotonic()
        if (limit or self._blocks_host) and not torch.cuda.is_current_stream_capturing():
            while not self.is_completed():
                if limit and time.monotonic() - start > limit:
                    self._owner.time_out(limit)
                time.sleep(_POLL_SECONDS)
        return True

    def result(self) -> list[Tensor]:
        self._owner.check()
        return self._results

    def get_future(self) -> "Future[list[Tensor]]":
        future: Future[list[Tensor]] = Future(devices=[self._owner.device])
        # The future records an event on the current stream, and its users' streams wait for that.
        with torch.cuda.stream(self._owner.stream_at(self.event)):
            future.set_result(self.result())
        return future


class CudaQueue(Queue):
    def __init__(self, rank: _native.Rank, device: torch.device, handling: str) -> None:
        super().__init__(rank, device)
        self.stream = torch.cuda.Stream(device)
        self._latest: torch.cuda.Event | None = None
        self._has_finished = False
        self._waits_on_host = os.environ.get("TORCH_NCCL_BLOCKING_WAIT", "").strip().lower() in _TRUE
        # A program that waits on the host gets each failure as an exception.
        if handling != "0" and not self._waits_on_host:
            rank.watch(ends_process=handling != "2")

    def check(self) -> None:
        if not self._has_finished:
            native(self.rank.check)

    def stream_at(self, event: torch.cuda.Event) -> torch.cuda.Stream:
        """A stream that is behind the batch of `event`, and behind no later one."""
        if event is self._latest:
            return self.stream
        stream = torch.cuda.Stream(self.device)
        stream.wait_event(event)
        return stream

    def _launch(self, batch: Batch, stream: torch.cuda.Stream) -> None:
        """`stream` must be current."""
        copy(batch.before)
        native(batch.enqueue, self.rank, stream.cuda_stream)
        copy(batch.after)

    def submit(self, batch: Batch, *, is_async: bool, is_barrier: bool = False) -> CudaWork | None:
        current = torch.cuda.current_stream(self.device)
        blocks_host = is_barrier or self._waits_on_host
        if not is_async and not blocks_host:
            self._launch(batch, current)
            return None
        self.stream.wait_stream(current)
        work = CudaWork(self, batch, current, blocks_host)
        self._latest = work.event
        with torch.cuda.stream(self.stream):
            self._launch(batch, self.stream)
        work.event.record(self.stream)
        if is_async:
            return work
        work.wait()
        return None

    def close(self) -> None:
        try:
            self.check()
        except dist.DistBackendError:
            is_sound = False
        else:
            is_sound = True
        native(self.rank.close)
        self._has_finished = is_sound
