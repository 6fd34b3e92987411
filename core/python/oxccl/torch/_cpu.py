"""Runs batches of CPU tensors on a thread, which stands for a stream."""

import queue
import threading
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from oxccl import _native
from oxccl.torch._batch import Batch, copy
from oxccl.torch._queue import Queue, native, seconds
from oxccl.torch._untraced import untraced


@untraced
class CpuWork(dist.Work):  # type: ignore[misc, unused-ignore]
    """A batch that has failed raises wherever a finished one would answer."""

    def __init__(self, owner: "CpuQueue", results: list[Tensor]) -> None:
        super().__init__()
        self._owner = owner
        self._results = results
        self._error: Exception | None = None
        self.ended = threading.Event()
        self._signal: Future[None] = Future()

    def end(self, error: Exception | None) -> None:
        self._error = error
        self.ended.set()
        self._signal.set_result(None)

    def is_completed(self) -> bool:
        has_ended = self.ended.is_set()
        if has_ended and self._error:
            raise self._error
        return has_ended

    def is_success(self) -> bool:
        return self.ended.is_set() and not self._error

    def wait(self, timeout: timedelta | None = None) -> bool:
        limit = seconds(timeout)
        if not self.ended.wait(limit) and limit:
            self._owner.time_out(limit)
        return self.is_completed()

    def synchronize(self) -> None:
        self.wait()

    def result(self) -> list[Tensor]:
        self.wait()
        return self._results

    def get_future(self) -> "Future[list[Tensor]]":
        # Only an error from a callback reaches C++ as one. Older releases take `set_exception` for a value there.
        return self._signal.then(lambda _: self.result())


class CpuQueue(Queue):
    def __init__(self, rank: _native.Rank, device: torch.device) -> None:
        super().__init__(rank, device)
        self._jobs: queue.SimpleQueue[tuple[Batch, CpuWork] | None] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._is_open = True
        self._thread = threading.Thread(target=self._serve, name="oxccl", daemon=True)
        self._thread.start()

    def _serve(self) -> None:
        while self._run_next():
            pass

    def _run_next(self) -> bool:
        job = self._jobs.get()
        if job is None:
            return False
        batch, work = job
        try:
            copy(batch.before)
            try:
                native(batch.enqueue, self.rank, 0)
            finally:
                # Calls ahead of a refused one may be using the tensors.
                native(self.rank.wait)
            copy(batch.after)
        except Exception as error:  # noqa: BLE001 (the work raises it)
            work.end(error)
        else:
            work.end(None)
        return True

    def submit(self, batch: Batch, *, is_async: bool, is_barrier: bool = False) -> CpuWork | None:
        work = CpuWork(self, batch.results)
        with self._lock:
            if not self._is_open:
                raise dist.DistBackendError("oxccl: the group has been aborted or destroyed")
            self._jobs.put((batch, work))
        # A future's callback runs on the queue's thread, and may wait for a call of its own.
        while threading.current_thread() is self._thread and not work.ended.is_set():
            self._run_next()
        if is_async:
            return work
        work.wait()
        return None

    def _drain(self) -> None:
        with self._lock:
            self._is_open = False
            self._jobs.put(None)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def close(self) -> None:
        self._drain()
        native(self.rank.close)

    def abort(self) -> None:
        super().abort()
        self._drain()

    def leave(self) -> None:
        super().leave()
        # A thread that is in PyTorch when the interpreter ends takes the process down.
        self._drain()
