"""All-to-all-v whose counts stay on the device."""

import os
import time

import pytest
import torch
import torch.distributed as dist

from oxccl.torch import all_to_all_v

ROWS, CAPACITY = 24, 100


def routing(ranks, seed):
    """Every rank's rows, and the counts by sender and receiver, which leave some rows unsent."""
    generator = torch.Generator().manual_seed(seed)
    rows = torch.randn(ranks, ROWS, 3, 40, generator=generator)
    return rows, torch.randint(ROWS // ranks + 1, (ranks, ranks), generator=generator)


def check(results, rows, counts, rank):
    output, received, offsets = (it.cpu() for it in results)
    ends = counts.cumsum(1)[:, rank]
    expected = torch.cat([own[end - count : end] for own, end, count in zip(rows, ends, counts[:, rank])])
    assert output.shape == (CAPACITY, *rows.shape[2:]) and torch.equal(output[: len(expected)], expected)
    assert torch.equal(received, counts[:, rank]) and torch.equal(offsets, received.cumsum(0) - received)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.complex64, torch.int16])
def test_rows_arrive_from_views_too(rank, ranks, device, dtype):
    rows, counts = routing(ranks, 1)
    rows = (rows * 100).to(dtype)
    check(all_to_all_v(rows[rank].to(device), counts[rank].to(device), CAPACITY), rows, counts, rank)
    rows, counts = rows[:, :, 0, 1], counts.t()
    column = counts.t().contiguous().to(device)[:, rank]
    check(all_to_all_v(rows.to(device)[rank], column, CAPACITY), rows, counts, rank)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_round_trip_and_its_gradient(rank, ranks, device, is_compiled):
    def layer(rows, counts):
        arrived, received, _ = all_to_all_v(rows * 2, counts, CAPACITY, dist.group.WORLD)
        return all_to_all_v(arrived * (rank + 1), received, ROWS)[0]

    if is_compiled:
        compiler = os.environ.get("OXCCL_TEST_COMPILER", "inductor" if device.type == "cuda" else "aot_eager")
        layer = torch.compile(layer, backend=compiler, fullgraph=True)
    for seed in (2, 3):
        rows, counts = (it[rank].to(device) for it in routing(ranks, seed))
        factors = 2.0 * torch.arange(1, ranks + 1, device=device).repeat_interleave(counts).view(-1, 1, 1)
        returned = layer(rows.requires_grad_(), counts)
        sent = len(factors)
        assert torch.equal(returned[:sent], rows[:sent] * factors)
        returned.backward(torch.ones_like(returned))
        assert (rows.grad[:sent] == factors).all() and not rows.grad[sent:].any()


def test_a_graph_replays_with_new_counts(rank, ranks, device):
    if device.type != "cuda":
        pytest.skip("only CUDA has graphs")
    own, counts = (it[rank].to(device) for it in routing(ranks, 4))
    all_to_all_v(own, counts, CAPACITY)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = all_to_all_v(own, counts, CAPACITY)
    for seed in (5, 6, 7):
        all_rows, all_counts = routing(ranks, seed)
        own.copy_(all_rows[rank]), counts.copy_(all_counts[rank])
        graph.replay()
        check(results, all_rows, all_counts, rank)


def test_wrong_arguments_are_refused(ranks, device):
    rows, counts = torch.ones(ROWS, device=device), torch.zeros(ranks, dtype=torch.int64, device=device)
    for arguments, words in [
        ((rows, counts.int(), 1), "torch.int64"),
        ((rows, counts[1:], 1), "as many counts"),
        ((rows, counts, -1), "capacity"),
        ((rows[0], counts, 1), "needs rows"),
    ]:
        with pytest.raises(ValueError, match=words):
            all_to_all_v(*arguments)


def test_a_negative_count_fails_the_group_in_words(rank, ranks, device):
    group = dist.new_group(backend="oxccl")
    rows, good = torch.ones(ROWS, device=device), torch.ones(ranks, dtype=torch.int64, device=device)
    bad = good * (-3 if rank == 1 else 1)
    assert all_to_all_v(rows, good, CAPACITY, group)[1].tolist() == [1] * ranks
    dist.barrier()
    with pytest.raises(dist.DistBackendError, match="rank 1's all-to-all-v has a negative count of -3 rows for rank 0"):
        # On a GPU the call only blocks its stream, and a later one raises.
        for _ in range(1000):
            all_to_all_v(rows, bad, CAPACITY, group)
            time.sleep(0.05)
    group.abort()
    dist.barrier()
    dist.destroy_process_group(group)
