"""Each kind of parallelism must train as one process does on the whole batch."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import _functional_collectives as functional
from torch.distributed import pipelining
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

WIDTH, BATCH, STEPS = 16, 32, 3
loss_of = nn.functional.mse_loss


@pytest.fixture
def model(device, ranks):
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(WIDTH, 32), nn.Tanh(), nn.Linear(32, WIDTH)) for _ in range(ranks)]
    return nn.Sequential(*blocks).to(device, torch.float64)


@pytest.fixture
def batches(device):
    generator = torch.Generator().manual_seed(2)
    return torch.randn(STEPS, 2, BATCH, WIDTH, generator=generator, dtype=torch.float64).to(device)


def train(model, batches, part=0, parts=1, backward=None):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for batch in batches:
        inputs, targets = batch.chunk(parts, dim=1)[part]
        if backward:
            backward(inputs, targets)
        else:
            loss_of(model(inputs), targets).backward()
        optimizer.step()
        optimizer.zero_grad()


@pytest.fixture
def alone(model, batches):
    alone = copy.deepcopy(model)
    train(alone, batches)
    assert not torch.allclose(alone[0][0].weight, model[0][0].weight)
    return alone


def check(model, alone, tolerance=1e-12):
    whole = [it.full_tensor() if isinstance(it, DTensor) else it for it in model.parameters()]
    torch.testing.assert_close(whole, list(alone.parameters()), rtol=0, atol=tolerance)


@pytest.mark.parametrize("options", [{}, {"find_unused_parameters": True, "gradient_as_bucket_view": True}])
def test_ddp(model, alone, batches, rank, ranks, options):
    # Only rank 0's weights count.
    model[0][0].weight.data += rank
    train(nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.004, **options), batches, rank, ranks)
    check(model, alone)


def test_ddp_with_a_hook_that_compresses(model, alone, batches, rank, ranks):
    parallel = nn.parallel.DistributedDataParallel(model)
    parallel.register_comm_hook(None, default_hooks.fp16_compress_hook)
    train(parallel, batches, rank, ranks)
    check(model, alone, 1e-3)


def shard(model, mesh):
    for part in [*model, model]:
        fully_shard(part, mesh=mesh)


def split_tensors(model, mesh):
    for block in model:
        parallelize_module(block, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})


@pytest.mark.parametrize("shape", [(4,), (2, 2)], ids=["sharded", "hybrid"])
def test_fsdp(model, alone, batches, rank, ranks, device, shape):
    shard(model, init_device_mesh(device.type, shape, mesh_dim_names=("replicate", "shard")[-len(shape) :]))
    train(model, batches, rank, ranks)
    check(model, alone)


def test_tensor_parallelism(model, alone, batches, ranks, device):
    split_tensors(model, init_device_mesh(device.type, (ranks,)))
    train(model, batches)
    check(model, alone)


def test_fsdp_over_tensor_parallelism(model, alone, batches, device):
    mesh = init_device_mesh(device.type, (2, 2), mesh_dim_names=("data", "tensor"))
    split_tensors(model, mesh["tensor"])
    shard(model, mesh["data"])
    train(model, batches, mesh["data"].get_local_rank(), 2)
    check(model, alone)


@pytest.mark.parametrize("schedule", [pipelining.ScheduleGPipe, pipelining.Schedule1F1B])
def test_pipeline_parallelism(model, alone, batches, rank, ranks, device, schedule):
    stage = pipelining.PipelineStage(model[rank], rank, ranks, device)
    pipeline = schedule(stage, n_microbatches=8, loss_fn=loss_of)

    def backward(inputs, targets):
        pipeline.step(*([inputs] if rank == 0 else []), target=targets if rank == ranks - 1 else None)

    train(model[rank], batches, backward=backward)
    check(model[rank], alone[rank])


def test_collectives_compile_without_a_graph_break(rank, ranks, device, compiler):
    @torch.compile(backend=compiler, fullgraph=True)
    def step(own):
        total = own * 2
        dist.all_reduce(total)
        gathered = functional.all_gather_tensor(total + own, 0, dist.group.WORLD)
        return functional.reduce_scatter_tensor(gathered, "sum", 0, dist.group.WORLD) + 1

    for scale in (1.0, 3.0):
        result = step(torch.full((5,), scale * rank, device=device))
        assert result.tolist() == [scale * ranks * (ranks * (ranks - 1) + rank) + 1] * 5


def test_a_call_that_breaks_the_graph_runs_as_it_is(rank, ranks, device, compiler):
    @torch.compile(backend=compiler)
    def step(own):
        total = (own * 2).t()
        dist.all_reduce(total, async_op=True).wait()
        return total + 1

    for scale in (1.0, 3.0):
        assert step(torch.full((2, 3), scale * rank, device=device)).unique().item() == scale * ranks * (ranks - 1) + 1


def test_compiled_tensor_parallelism(model, alone, batches, ranks, device, compiler):
    split_tensors(model, init_device_mesh(device.type, (ranks,)))
    train(torch.compile(model, backend=compiler, fullgraph=True), batches)
    check(model, alone)


def test_compiled_ddp(model, alone, batches, rank, ranks, compiler):
    train(torch.compile(nn.parallel.DistributedDataParallel(model), backend=compiler), batches, rank, ranks)
    check(model, alone)
