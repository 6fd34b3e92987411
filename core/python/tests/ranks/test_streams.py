"""What only CUDA tensors have: streams and graphs."""

import pytest
import torch
import torch.distributed as dist


def delay():
    """Keeps the current stream busy for about 50 ms, so that work which does not wait for it overtakes it."""
    torch.cuda._sleep(100_000_000)


@pytest.fixture
def own(device):
    own = torch.zeros(1 << 16, device=device)
    # A kernel's first launch waits for the GPU, which would hide a missing wait.
    dist.all_reduce(own.fill_(0))
    delay()
    torch.cuda.synchronize()
    return own


@pytest.mark.parametrize("is_async", [False, True])
def test_a_call_follows_the_current_stream_and_a_wait_orders_another(own, ranks, is_async):
    producer, consumer = torch.cuda.Stream(), torch.cuda.Stream()
    with torch.cuda.stream(producer):
        delay()
        work = dist.all_reduce(own.fill_(1), async_op=is_async)
    with torch.cuda.stream(consumer if is_async else producer):
        if is_async:
            work.wait()
        assert own.unique().item() == ranks


def test_the_allocator_keeps_a_dropped_input_until_the_call_has_run(own, rank, ranks):
    output = own.new_empty(ranks * len(own))
    if rank == 0:
        delay()
    dist.all_reduce(own, async_op=True)
    work = dist.all_gather_into_tensor(output, torch.ones_like(own), async_op=True)
    litter = [torch.full_like(own, -1) for _ in range(16)]
    work.wait()
    assert output.unique().item() == 1 and torch.cat(litter).unique().item() == -1


@pytest.mark.parametrize("is_async", [False, True])
def test_a_graph_replays_with_new_inputs(own, rank, ranks, is_async):
    gathered, received = [torch.empty_like(own) for _ in range(ranks)], torch.empty_like(own)

    def step():
        total = own * 2
        for call in (lambda **it: dist.all_reduce(total, **it), lambda **it: dist.all_gather(gathered, total, **it)):
            work = call(async_op=is_async)
            if is_async:
                work.wait()
        ring = [dist.P2POp(dist.isend, own, (rank + 1) % ranks), dist.P2POp(dist.irecv, received, (rank - 1) % ranks)]
        for work in dist.batch_isend_irecv(ring):
            work.wait()

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    for scale in (1, 2, 3):
        own.fill_(scale * rank)
        graph.replay()
        assert torch.cat(gathered).unique().item() == scale * ranks * (ranks - 1)
        assert received.unique().item() == scale * ((rank - 1) % ranks)
