"""Checks every torch.distributed collective against a reference that each rank works out by itself.

    oxccl run -- torchrun --nproc-per-node 4 torch_collectives.py [--lazy] [--no-destroy]

Inputs are small whole numbers, so results are exact in any order. It needs at least two ranks.
"""

import argparse
import ctypes
import os
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

# One that is all latency, and one that takes many slices and has a ragged end.
COUNTS = (5, 1_000_003)


def data(rank: int, count: int, salt: int = 0) -> Tensor:
    """What `rank` brings to a call."""
    values = torch.randint(1, 4, (count,), generator=torch.Generator().manual_seed(1000 * salt + rank))
    return values.float().cuda()


def empty(count: int) -> Tensor:
    return torch.full((count,), -1.0).cuda()


def expect(found: Tensor | Sequence[Tensor], wanted: Tensor | Sequence[Tensor]) -> None:
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)


class Checks:
    """Each `check_` method takes a count, and is run on all ranks."""

    def __init__(self) -> None:
        self.rank: int = dist.get_rank()
        self.ranks: int = dist.get_world_size()
        self.last = self.ranks - 1
        self.next, self.previous = (self.rank + 1) % self.ranks, (self.rank - 1) % self.ranks

    def own(self, count: int, salt: int = 0) -> Tensor:
        return data(self.rank, count, salt)

    def every(self, count: int, salt: int = 0) -> Tensor:
        """All ranks' inputs, one to a row."""
        return torch.stack([data(rank, count, salt) for rank in range(self.ranks)])

    def check_all_reduce(self, count: int) -> None:
        every, ops = self.every(count), dist.ReduceOp
        for op, wanted in [
            (ops.SUM, every.sum(0)),
            (ops.PRODUCT, every.prod(0)),
            (ops.MIN, every.amin(0)),
            (ops.MAX, every.amax(0)),
        ]:
            found = self.own(count)
            dist.all_reduce(found, op)
            expect(found, wanted)
        found = self.own(count)
        dist.all_reduce(found, ops.AVG)
        torch.testing.assert_close(found, every.mean(0))

    def check_types_and_unaligned_views(self, count: int) -> None:
        for dtype in (torch.bfloat16, torch.int64, torch.bool):
            found = (self.own(count + 1) - 1).to(dtype)[1:]
            dist.all_reduce(found)
            expect(found, (self.every(count + 1) - 1).sum(0).to(dtype)[1:])

    def check_premultiplied_sum(self, count: int) -> None:
        wanted = (self.every(count) * torch.arange(1, self.ranks + 1).cuda()[:, None]).sum(0)
        for factor in (self.rank + 1.0, torch.tensor([self.rank + 1.0]).cuda()):
            found = self.own(count)
            dist.all_reduce(found, dist._make_nccl_premul_sum(factor))
            expect(found, wanted)

    def check_broadcast_and_reduce(self, count: int) -> None:
        copy, total = self.own(count), self.own(count)
        dist.broadcast(copy, self.last)
        dist.reduce(total, self.last)
        expect(copy, data(self.last, count))
        if self.rank == self.last:
            expect(total, self.every(count).sum(0))

    def check_all_gather(self, count: int) -> None:
        whole = empty(self.ranks * count)
        dist.all_gather_into_tensor(whole, self.own(count))
        expect(whole, self.every(count).flatten())
        for counts in ([count] * self.ranks, range(count, count + self.ranks)):
            parts = [empty(each) for each in counts]
            dist.all_gather(parts, self.own(counts[self.rank]))
            expect(parts, [data(rank, each) for rank, each in enumerate(counts)])

    def check_reduce_scatter(self, count: int) -> None:
        share = empty(count)
        dist.reduce_scatter_tensor(share, self.own(self.ranks * count))
        expect(share, self.every(self.ranks * count).sum(0).chunk(self.ranks)[self.rank])
        for counts in ([count] * self.ranks, range(count, count + self.ranks)):
            share = empty(counts[self.rank])
            dist.reduce_scatter(share, [self.own(each, rank) for rank, each in enumerate(counts)])
            expect(share, self.every(counts[self.rank], self.rank).sum(0))

    def check_gather_and_scatter(self, count: int) -> None:
        is_root, every = self.rank == self.last, list(self.every(count))
        parts, share = [empty(count) for _ in every], empty(count)
        dist.gather(self.own(count), parts if is_root else None, self.last)
        dist.scatter(share, every if is_root else None, self.last)
        expect(share, self.own(count))
        if is_root:
            expect(parts, every)

    def check_all_to_all(self, count: int) -> None:
        sent, wanted = [self.own(count, to) for to in range(self.ranks)], self.every(count, self.rank)
        whole, parts = empty(self.ranks * count), [empty(count) for _ in sent]
        dist.all_to_all_single(whole, torch.cat(sent))
        dist.all_to_all(parts, sent)
        expect([whole, *parts], [wanted.flatten(), *wanted])

    def check_uneven_all_to_all(self, count: int) -> None:
        def part(source: int, to: int) -> Tensor:
            return data(source, (source + 2 * to) % 3 * count, to)

        sent = [part(self.rank, to) for to in range(self.ranks)]
        wanted = [part(source, self.rank) for source in range(self.ranks)]
        whole = empty(sum(map(len, wanted)))
        dist.all_to_all_single(whole, torch.cat(sent), list(map(len, wanted)), list(map(len, sent)))
        expect(whole, torch.cat(wanted))

    def check_send_and_recv(self, count: int) -> None:
        sent, found = self.own(count), empty(count)
        if self.rank == 0:
            dist.send(sent, self.next)
        dist.recv(found, self.previous)
        if self.rank != 0:
            dist.send(sent, self.next)
        expect(found, data(self.previous, count))

    def check_batch_isend_irecv(self, count: int) -> None:
        found = [empty(count), empty(count)]
        batch = [
            dist.P2POp(dist.isend, self.own(count, 1), self.next),
            dist.P2POp(dist.irecv, found[0], self.previous),
            dist.P2POp(dist.isend, self.own(count, 2), self.previous),
            dist.P2POp(dist.irecv, found[1], self.next),
        ]
        for work in dist.batch_isend_irecv(batch):
            work.wait()
        expect(found, [data(self.previous, count, 1), data(self.next, count, 2)])

    def check_asynchronous_and_coalesced_calls(self, count: int) -> None:
        found = [self.own(count, salt) for salt in range(4)]
        work = dist.all_reduce(found[0], async_op=True)
        dist.all_reduce(found[1])
        with dist._coalescing_manager():
            dist.all_reduce(found[2])
            dist.all_reduce(found[3])
        work.wait()
        expect(found, [self.every(count, salt).sum(0) for salt in range(4)])

    def check_objects_and_barrier(self, count: int) -> None:
        found: list[object] = [None] * self.ranks
        dist.all_gather_object(found, (self.rank, count))
        dist.barrier()
        if found != [(rank, count) for rank in range(self.ranks)]:
            raise AssertionError(f"gathered {found}")

    def check_new_group(self, count: int) -> None:
        for members in (list(range(1, self.ranks)), [0, self.last]):
            group = dist.new_group(members)
            if self.rank in members:
                found = self.own(count)
                dist.all_reduce(found, group=group)
                expect(found, self.every(count)[members].sum(0))
                dist.destroy_process_group(group)

    def check_cuda_graph(self, count: int) -> None:
        found, graph = empty(count + 2), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            dist.all_reduce(found)
            dist.all_reduce(found, async_op=True).wait()
        for salt in range(3):
            found.copy_(self.own(count + 2, salt))
            graph.replay()
            dist.all_reduce(found)
            expect(found, self.every(count + 2, salt).sum(0) * self.ranks**2)

    def run(self) -> None:
        for name in [name for name in vars(Checks) if name.startswith("check_")]:
            check: Callable[[int], None] = getattr(self, name)
            for count in COUNTS:
                check(count)
            dist.barrier()
            if self.rank == 0:
                print(f"ok: {name.removeprefix('check_')}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--lazy", action="store_true", help="make communicators on first use, and not by splitting")
    parser.add_argument("--no-destroy", action="store_true", help="exit without destroying the process group")
    arguments = parser.parse_args()
    if not hasattr(ctypes.CDLL(None), "ncclOxcclVersion"):
        parser.error("oxccl is not loaded: start this with `oxccl run`")

    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    torch.cuda.set_device(device)
    dist.init_process_group("nccl", device_id=None if arguments.lazy else device)
    checks = Checks()
    checks.run()
    if not arguments.no_destroy:
        dist.destroy_process_group()
    if checks.rank == 0:
        print(f"all checks passed on {checks.ranks} ranks")


if __name__ == "__main__":
    main()
