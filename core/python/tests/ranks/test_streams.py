"""What only CUDA tensors have: streams and graphs."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as functional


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


@pytest.mark.parametrize("ending", ["waited", "waited elsewhere", "dropped"])
def test_the_allocator_keeps_a_dropped_input_until_the_call_has_run(own, rank, ranks, ending):
    output = own.new_empty(ranks * len(own))
    if rank == 0:
        delay()
    dist.all_reduce(own, async_op=True)
    work = dist.all_gather_into_tensor(output, torch.ones_like(own), async_op=True)
    if ending == "waited elsewhere":
        with torch.cuda.stream(torch.cuda.Stream()):
            work.wait()
    if ending != "waited":
        work = None
    litter = [torch.full_like(own, -1) for _ in range(16)]
    work.wait() if work else torch.cuda.synchronize()
    assert output.unique().item() == 1 and torch.cat(litter).unique().item() == -1


def test_an_inputs_memory_is_free_after_the_wait_though_the_gpu_lags(own, ranks):
    output = own.new_empty(ranks * len(own))
    delay()
    active = torch.cuda.memory_stats()["active_bytes.all.current"]
    for _ in range(8):
        dist.all_gather_into_tensor(output, torch.ones_like(own), async_op=True).wait()
    assert torch.cuda.memory_stats()["active_bytes.all.current"] <= active


@pytest.mark.parametrize("later_calls", [0, 1])
def test_a_future_orders_the_stream_that_waits_for_it(own, rank, ranks, later_calls):
    later = own.clone()
    if rank == 0:
        delay()
    first = dist.all_reduce(own.fill_(1), async_op=True)
    others = [dist.all_reduce(later, async_op=True) for _ in range(later_calls)]
    assert first.get_future().wait()[0].unique().item() == ranks
    assert all(work.wait() for work in others)


def test_with_blocking_waits_a_failure_is_an_exception(own, rank, monkeypatch):
    monkeypatch.setenv("TORCH_NCCL_BLOCKING_WAIT", "1")
    group = dist.new_group(backend="oxccl")
    dist.all_reduce(own, group=group)
    dist.barrier()
    with pytest.raises(dist.DistBackendError, match="differ in"):
        dist.all_reduce(own[rank == 1 :], group=group)
    group.abort()
    dist.destroy_process_group(group)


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


def test_a_graph_captures_a_whole_step_of_ddp(rank, ranks, device):
    stream, inputs = torch.cuda.Stream(), torch.zeros(1, 8, device=device)
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1, device=device))
        # DDP times its first ten steps with events, which a capture forbids.
        for _ in range(11):
            model(inputs).sum().backward()
    model.zero_grad()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        model(inputs).sum().backward()
    for scale in (1, 2):
        inputs.fill_(2 * scale * rank)
        graph.replay()
        assert model.module.weight.grad.unique().item() == scale * (ranks - 1)


def test_the_compiler_captures_collectives_in_its_graphs(rank, ranks, device):
    @torch.compile(mode="reduce-overhead", fullgraph=True)
    def step(own):
        total = functional.all_reduce(own * 2, "sum", dist.group.WORLD)
        return functional.all_gather_tensor(total, 0, dist.group.WORLD) + 1

    for scale in range(4):
        own = torch.full((5,), float(scale * rank), device=device)
        assert step(own).tolist() == [scale * ranks * (ranks - 1) + 1] * 5 * ranks
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
