"""One rank of the PyTorch tables. It times `torch.distributed` on ordinary tensors, with whichever NCCL is loaded.

Rank 0 writes the JSON file that the argument names. A wrong result ends the rank with an error.
"""

import ctypes
import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
RANK, RANKS = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
ROUNDS = 7
# Without a graph, up to one round in four stalls for milliseconds, which can move the median of 7.
EAGER_ROUNDS = 35
TOKEN = 7168

Work = Callable[[], object]


def tensor(size: int) -> Any:
    return torch.randn(size // 2, dtype=torch.bfloat16, device="cuda")


def elapsed(work: Work, lead_in: Work, rounds: int = ROUNDS) -> float:
    """The median microseconds of `work` on the slowest rank. `lead_in` brings the ranks into step."""
    times = []
    for _ in range(rounds):
        events = [torch.cuda.Event(enable_timing=True) for _ in range(2)]
        dist.barrier()
        lead_in()
        events[0].record()
        work()
        events[1].record()
        torch.cuda.synchronize()
        times.append(1000 * events[0].elapsed_time(events[1]))
    slowest = torch.tensor(times, device="cuda")
    dist.all_reduce(slowest, dist.ReduceOp.MAX)
    return float(slowest.median())


def time_of(call: Work, size: int, in_graph: bool) -> float:
    # NCCL's short calls take up to 40% longer in a graph of 100, or behind another replay.
    calls = max(4, min(50, 512 * MIB // size))

    def repeat() -> None:
        for _ in range(calls):
            call()

    call()
    if not in_graph:
        return elapsed(repeat, call, EAGER_ROUNDS) / calls
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        repeat()
    graph.replay()
    return elapsed(graph.replay, call) / calls


def check(found: Any, expected: Any) -> None:
    if not bool((found == expected).all()):
        raise SystemExit(f"rank {RANK} has a wrong result")


# Each case makes its buffers, checks one call on small integers, and gives the call with random data.


def all_reduce(size: int) -> Work:
    values = tensor(size).fill_(RANK)
    dist.all_reduce(values)
    check(values, sum(range(RANKS)))
    values.normal_()
    return lambda: dist.all_reduce(values)


def all_gather(size: int) -> Work:
    share, whole = tensor(size // RANKS).fill_(RANK), tensor(size)
    dist.all_gather_into_tensor(whole, share)
    check(whole.view(RANKS, -1), torch.arange(RANKS, device="cuda")[:, None])
    share.normal_()
    return lambda: dist.all_gather_into_tensor(whole, share)


def reduce_scatter(size: int) -> Work:
    share, whole = tensor(size // RANKS), tensor(size).fill_(RANK)
    dist.reduce_scatter_tensor(share, whole)
    check(share, sum(range(RANKS)))
    whole.normal_()
    return lambda: dist.reduce_scatter_tensor(share, whole)


def exchange(sent: Any, received: Any, splits: list[list[int]]) -> Work:
    dist.all_to_all_single(received, sent.fill_(RANK), *splits)
    check(received.view(RANKS, -1), torch.arange(RANKS, device="cuda")[:, None])
    sent.normal_()
    return lambda: dist.all_to_all_single(received, sent, *splits)


def all_to_all(size: int) -> Work:
    return exchange(tensor(size), tensor(size), [])


def uneven_all_to_all(size: int) -> Work:
    """Tokens go to the ranks in the proportions 1 to 2 to 3 and so on."""
    lengths = [TOKEN * (size // (2 * TOKEN) * (rank + 1) // sum(range(RANKS + 1))) for rank in range(RANKS)]
    return exchange(tensor(2 * sum(lengths)), tensor(2 * RANKS * lengths[RANK]), [[lengths[RANK]] * RANKS, lengths])


def grouped(size: int) -> Work:
    pieces = [tensor(size).fill_(RANK) for _ in range(64)]

    def call() -> None:
        with dist._coalescing_manager():
            for piece in pieces:
                dist.all_reduce(piece)

    call()
    check(torch.stack(pieces), sum(range(RANKS)))
    return call


CASES: list[tuple[str, Callable[[int], Work], list[int], bool]] = [
    ("all-reduce", all_reduce, [16 * KIB, 256 * KIB, MIB, 4 * MIB, 16 * MIB, 128 * MIB, GIB], True),
    ("all-reduce, no graph", all_reduce, [16 * KIB, 128 * MIB], False),
    ("all-gather", all_gather, [MIB, 16 * MIB, 128 * MIB], True),
    ("reduce-scatter", reduce_scatter, [MIB, 16 * MIB, 128 * MIB], True),
    ("all-to-all", all_to_all, [MIB, 16 * MIB, 128 * MIB], True),
    ("uneven all-to-all", uneven_all_to_all, [2 * MIB, 56 * MIB], True),
    ("64 grouped all-reduces", grouped, [8 * KIB], True),
]


def products_beside_an_all_reduce(width: int, repeats: int) -> dict[str, float]:
    """When matrix products end that begin together with an all-reduce of 256 MiB, and how long they take alone."""
    square, gradients, small = tensor(2 * width**2).view(width, -1), tensor(256 * MIB), tensor(KIB)

    def multiply() -> None:
        for _ in range(repeats):
            torch.mm(square, square)

    def overlap() -> None:
        dist.all_reduce(gradients, async_op=True)
        multiply()

    def lead_in() -> None:
        dist.all_reduce(small)

    overlap()
    torch.cuda.synchronize()
    times = {"alone": elapsed(multiply, lead_in), "overlapped": elapsed(overlap, lead_in)}
    return {"width": width, "repeats": repeats, **times}


def communicator_bytes() -> float:
    """The GPU memory that a further communicator takes on each rank, with a short and a long all-reduce."""
    values = [tensor(KIB), tensor(64 * MIB)]

    def free() -> int:
        dist.barrier()
        bytes_free: int = torch.cuda.mem_get_info()[0]
        dist.barrier()
        return bytes_free

    for each in values:
        dist.all_reduce(each)
    before, group = free(), dist.new_group()
    for each in values:
        dist.all_reduce(each, group=group)
    torch.cuda.synchronize()
    return (before - free()) / -(-RANKS // int(torch.cuda.device_count()))


def main() -> None:
    device = torch.device("cuda", RANK % torch.cuda.device_count())
    torch.cuda.set_device(device)
    dist.init_process_group("nccl", device_id=device)
    version = ctypes.c_int()
    ctypes.CDLL(None).ncclGetVersion(ctypes.byref(version))
    report = {
        "gpu": torch.cuda.get_device_name(),
        "gpus": min(RANKS, torch.cuda.device_count()),
        "torch": torch.__version__.split("+")[0],
        "version": f"{version.value // 10000}.{version.value // 100 % 100}.{version.value % 100}",
        "memory": communicator_bytes(),
        "cells": [
            {"case": name, "size": size, "time": time_of(case(size), size, in_graph)}
            for name, case, sizes, in_graph in CASES
            for size in sizes
        ],
        "products": [products_beside_an_all_reduce(*shape) for shape in [(4096, 1), (4096, 8), (8192, 1)]],
    }
    if RANK == 0:
        Path(sys.argv[1]).write_text(json.dumps(report))
    dist.barrier()
    # PyTorch's teardown would wait for the graphs to be collected.
    os._exit(0)


main()
