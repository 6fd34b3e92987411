"""Times an in-place bfloat16 all-reduce on PyTorch's "nccl" backend over the drop-in, and on the "oxccl" backend.

oxccl run -- torchrun --nproc-per-node 4 bench/scripts/backend_speed.py
"""

import os
import statistics
import time

import torch
import torch.distributed as dist

REPLAYS, EAGER_CALLS = 15, 500
GRAPH_CASES = [(16 << 10, False), (16 << 10, True), (1 << 20, False), (1 << 20, True), (64 << 20, False)]


def repeat(calls: int, tensor: torch.Tensor, group: dist.ProcessGroup, is_async: bool) -> None:
    for _ in range(calls):
        work = dist.all_reduce(tensor, group=group, async_op=is_async)
        if is_async:
            work.wait()


def in_graphs(tensor: torch.Tensor, groups: list[dist.ProcessGroup], is_async: bool) -> list[float]:
    """The median microseconds of a call for each group. Their graphs take turns."""
    calls, graphs = 50 if tensor.nbytes < 16 << 20 else 10, [torch.cuda.CUDAGraph() for _ in groups]
    for graph, group in zip(graphs, groups, strict=True):
        repeat(1, tensor, group, is_async)
        torch.cuda.synchronize()
        dist.barrier()
        with torch.cuda.stream(torch.cuda.Stream()):
            graph.capture_begin(capture_error_mode="thread_local")
            repeat(calls, tensor, group, is_async)
            graph.capture_end()
    times: list[list[float]] = [[] for _ in groups]
    for _ in range(REPLAYS):
        for graph, own in zip(graphs, times, strict=True):
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            dist.barrier()
            # The first replay brings the ranks into step.
            graph.replay()
            start.record()
            graph.replay()
            end.record()
            torch.cuda.synchronize()
            own.append(1000 * start.elapsed_time(end) / calls)
    return [statistics.median(own) for own in times]


def eagerly(tensor: torch.Tensor, group: dist.ProcessGroup, is_async: bool) -> float:
    """The mean microseconds of a call."""
    dist.barrier()
    start = time.perf_counter()
    repeat(EAGER_CALLS, tensor, group, is_async)
    torch.cuda.synchronize()
    return 1e6 * (time.perf_counter() - start) / EAGER_CALLS


def show(case: str, size: int, is_async: bool, times: list[float]) -> None:
    if dist.get_rank() == 0:
        kind = "async" if is_async else "blocking"
        print(f"{case}, {size} bytes, {kind}: drop-in {times[0]:.2f} us, backend {times[1]:.2f} us", flush=True)


def main() -> None:
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    dist.init_process_group("gloo")
    groups = [dist.new_group(backend=name) for name in ("nccl", "oxccl")]
    pool = torch.zeros(32 << 20, device="cuda", dtype=torch.bfloat16)
    for size, is_async in GRAPH_CASES:
        show("graph", size, is_async, in_graphs(pool[: size // 2], groups, is_async))
    for is_async in (False, True):
        show("eager", 16 << 10, is_async, [eagerly(pool[: 8 << 10], group, is_async) for group in groups])
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
