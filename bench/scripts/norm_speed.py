"""Times all-reduce, residual and RMSNorm as one call, beside an all-reduce that a Triton kernel follows.

    torchrun --nproc-per-node 8 bench/scripts/norm_speed.py target/release/libnccl.so

Ranks that share a GPU need MPS. A time is the median of 7 replays of a graph of 100 calls, on the slowest rank.
"""

import argparse
import ctypes
import os
import statistics
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import triton
import triton.language as tl
from torch import Tensor

BFLOAT16, SUM, EPSILON, CALLS, ROUNDS = 9, 0, 1e-6, 100, 7
Pointer = ctypes.c_void_p


class UniqueId(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_ubyte * 128),)


class Norm(ctypes.Structure):
    _fields_ = (
        ("row_length", ctypes.c_size_t),
        ("weight", Pointer),
        ("weight_bias", ctypes.c_float),
        ("epsilon", ctypes.c_float),
        *((name, Pointer) for name in ("residual", "residual_out", "fp8_out", "scale", "scales_out")),
    )


@triton.jit  # type: ignore[untyped-decorator, unused-ignore]
def separate_norm(sums, old, weight, new, out, epsilon, LENGTH: tl.constexpr, LANES: tl.constexpr):  # type: ignore[no-untyped-def]
    lanes = tl.arange(0, LANES)
    exists, places = lanes < LENGTH, tl.program_id(0) * LENGTH + lanes
    row = tl.load(sums + places, exists, 0.0) + tl.load(old + places, exists, 0.0)
    tl.store(new + places, row, exists)
    row = row.to(tl.float32)
    factor = tl.rsqrt(tl.sum(row * row) / LENGTH + epsilon)
    tl.store(out + places, row * factor * tl.load(weight + lanes, exists), exists)


class Rank:
    """A communicator of the ranks of `group`, through the C interface."""

    def __init__(self, library: str, group: Any = None) -> None:
        self.library, self.group, self.handle = ctypes.CDLL(library), group, Pointer()
        self.library.ncclGetLastError.restype = ctypes.c_char_p
        self.rank, self.ranks, unique = dist.get_rank(group), dist.get_world_size(group), UniqueId()
        if self.rank == 0:
            self.call("ncclGetUniqueId", ctypes.byref(unique))
        dist.broadcast(torch.frombuffer(unique, dtype=torch.uint8), 0, group)
        self.call("ncclCommInitRank", ctypes.byref(self.handle), self.ranks, unique, self.rank)

    def call(self, name: str, *arguments: object) -> None:
        if getattr(self.library, name)(*arguments):
            raise RuntimeError(f"{name}: {self.library.ncclGetLastError(None).decode()}")

    def reduce(self, name: str, source: Tensor, sink: Tensor, how: object) -> None:
        buffers = Pointer(source.data_ptr()), Pointer(sink.data_ptr()), ctypes.c_size_t(source.numel())
        self.call(name, *buffers, BFLOAT16, how, self.handle, Pointer(torch.cuda.current_stream().cuda_stream))

    def microseconds(self, work: Callable[[], None]) -> float:
        graph, times = torch.cuda.CUDAGraph(), torch.zeros(ROUNDS)
        work()
        torch.cuda.synchronize()
        with torch.cuda.graph(graph, capture_error_mode="relaxed"):
            for _ in range(CALLS):
                work()
        for index in range(ROUNDS):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            dist.barrier(self.group)
            # The first replay brings the ranks into step.
            graph.replay()
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            times[index] = start.elapsed_time(end) * 1000 / CALLS
        dist.all_reduce(times, dist.ReduceOp.MAX, self.group)
        return float(times.median())


class Case:
    """Buffers for so many rows, all apart. The inputs are small integers, so their sums are exact."""

    def __init__(self, rank: Rank, rows: int, length: int) -> None:
        self.rank, self.rows, self.length = rank, rows, length
        self.source, self.sums, self.old, self.new, self.out = (
            torch.randn(rows, length, device="cuda", dtype=torch.bfloat16) for _ in range(5)
        )
        self.weight = torch.randn_like(self.out[0])
        pattern = torch.arange(rows * length, device="cuda").view(rows, length) % 11 - 7
        self.source.copy_(pattern + rank.rank % 3)
        total = pattern * rank.ranks + sum(each % 3 for each in range(rank.ranks))
        self.expected = total.bfloat16() + self.old

    def plain(self) -> None:
        self.rank.reduce("ncclAllReduce", self.source, self.sums, SUM)

    def separate(self) -> None:
        self.plain()
        tensors = self.sums, self.old, self.weight, self.new, self.out
        separate_norm[(self.rows,)](*tensors, EPSILON, self.length, triton.next_power_of_2(self.length), num_warps=16)

    def fused(self) -> None:
        norm = Norm(self.length, self.weight.data_ptr(), 0.0, EPSILON, self.old.data_ptr(), self.new.data_ptr())
        self.rank.reduce("ncclOxcclAllReduceNorm", self.source, self.out, ctypes.byref(norm))

    def checked(self, work: Callable[[], None]) -> float:
        """The time of `work`, whose results must be right."""
        self.new.zero_()
        self.out.zero_()
        time = self.rank.microseconds(work)
        wide = self.expected.double()
        exact = wide * (wide.square().mean(1, keepdim=True) + EPSILON).rsqrt() * self.weight
        if not torch.equal(self.new, self.expected) or not ((self.out - exact).abs() <= exact.abs() / 255).all():
            raise RuntimeError(f"{work.__name__} is wrong on {self.rows} rows")
        return time


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("library", type=os.path.abspath, help="oxccl's libnccl.so")
    parser.add_argument("--length", type=int, default=8192, help="bfloat16 elements in a row")
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 4, 16, 64, 256, 1024])
    arguments = parser.parse_args()
    dist.init_process_group("gloo")
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    rank, gains = Rank(arguments.library), []
    lines = [f"| {rank.ranks} ranks, rows | All-reduce alone | Separate norm | Fused | Speed-up |", "|--:" * 5 + "|"]
    for rows in arguments.rows:
        case = Case(rank, rows, arguments.length)
        plain, separate, fused = rank.microseconds(case.plain), case.checked(case.separate), case.checked(case.fused)
        gains.append(separate / fused)
        lines.append(f"| {rows:,} | {plain:.1f} | {separate:.1f} | {fused:.1f} | {gains[-1]:.2f} |")
    if rank.rank == 0:
        print(*lines, f"| Geometric mean | | | | **{statistics.geometric_mean(gains):.2f}** |", sep="\n")
    rank.call("ncclCommDestroy", rank.handle)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
