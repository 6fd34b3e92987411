"""Times a mixture-of-experts exchange whose counts are on the GPU, beside an even all-to-all and beside NCCL.

    torchrun --nproc-per-node 8 bench/scripts/all_to_all_v.py

Each rank routes its tokens at random, and rank r is r + 1 times as likely a target as rank 0. It needs the Python
package. Ranks that share a GPU need MPS, and NCCL 2.30 or later in LD_PRELOAD with NCCL_MULTI_RANK_GPU_ENABLE=1 and
an NCCL_MAX_CTAS at which all ranks' blocks fit.
"""

import argparse
import os
import statistics
from collections.abc import Callable

import torch
import torch.distributed as dist

from oxccl.torch import all_to_all_v

ROUNDS = 9


def microseconds(call: Callable[[], object], calls: int, in_graph: bool, group: dist.ProcessGroup) -> float:
    """The slowest rank's median time for one call."""

    def batch() -> None:
        for _ in range(calls):
            call()

    batch()
    torch.cuda.synchronize()
    run = batch
    if in_graph:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            batch()
        run = graph.replay
    times = []
    for _ in range(ROUNDS):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        dist.barrier(group)
        # One more call lines the ranks up.
        call()
        start.record()
        run()
        end.record()
        torch.cuda.synchronize()
        times.append(start.elapsed_time(end) * 1000 / calls)
    slowest = torch.tensor([statistics.median(times)], device="cuda")
    dist.all_reduce(slowest, dist.ReduceOp.MAX, group)
    return float(slowest.item())


def measure(tokens: int, width: int, ours: dist.ProcessGroup) -> None:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    weights = torch.arange(1.0, ranks + 1).repeat(ranks, 1)
    targets = torch.multinomial(weights, tokens, replacement=True, generator=torch.Generator().manual_seed(1))
    table = torch.stack([row.bincount(minlength=ranks) for row in targets])
    counts, known = table[rank].cuda(), (table[:, rank].tolist(), table[rank].tolist())
    rows = torch.randn(tokens, width, device="cuda", dtype=torch.bfloat16)
    arrived, received, _ = all_to_all_v(rows, counts, ranks * tokens, ours)
    even, theirs, their_counts = torch.empty_like(rows), torch.empty_like(arrived), torch.empty_like(counts)
    filled = theirs[: sum(known[0])]

    def through_the_host() -> None:
        dist.all_to_all_single(their_counts, counts)
        incoming, outgoing = torch.stack([their_counts, counts]).tolist()
        dist.all_to_all_single(theirs[: sum(incoming)], rows, incoming, outgoing)

    def dispatch() -> object:
        return all_to_all_v(rows, counts, ranks * tokens, ours)

    cases: list[tuple[str, Callable[[], object], bool]] = [
        ("oxccl, even all-to-all", lambda: dist.all_to_all_single(even, rows, group=ours), True),
        ("oxccl, counts on the GPU", dispatch, True),
        ("oxccl, the way back", lambda: all_to_all_v(arrived, received, tokens, ours), True),
        ("oxccl, counts on the GPU, no graph", dispatch, False),
        ("NCCL, counts copied to the host, no graph", through_the_host, False),
        ("NCCL, counts fixed at capture", lambda: dist.all_to_all_single(filled, rows, *known), True),
    ]
    times: list[float] = []
    for name, call, in_graph in cases:
        times.append(microseconds(call, 50 if tokens <= 1024 else 5, in_graph, ours))
        if rank == 0:
            print(f"{tokens:>6} tokens  {name:<42} {times[-1]:8.1f} us {times[-1] / times[0]:6.2f}", flush=True)
    if not torch.equal(arrived[: len(filled)], filled):
        raise SystemExit(f"rank {rank} got other rows from oxccl than from NCCL")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokens", type=int, nargs="+", default=[128, 4096], help="rows that each rank sends")
    parser.add_argument("--width", type=int, default=7168, help="bfloat16 elements in a row")
    options = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("start this with torchrun")
    if options.width < 1 or any(it < 1 or it % int(os.environ["WORLD_SIZE"]) for it in options.tokens):
        parser.error("the width must be at least 1, and the even all-to-all needs as many tokens for each rank")
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    dist.init_process_group("nccl")
    ours = dist.new_group(backend="oxccl")
    for tokens in options.tokens:
        measure(tokens, options.width, ours)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
