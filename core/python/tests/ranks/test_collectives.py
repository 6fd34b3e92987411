"""Each call against what one process computes from all ranks' inputs."""

import functools

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

same = functools.partial(torch.testing.assert_close, rtol=0, atol=0)


@pytest.fixture
def inputs(device, ranks):
    """All ranks' tensors, of whole numbers that every type holds exactly."""

    def make(*shape, dtype=torch.float32):
        numbers = torch.randint(0, 4, (ranks, *shape), generator=torch.Generator().manual_seed(1))
        return list(numbers.to(device, dtype).unbind())

    return make


@pytest.fixture(params=[False, True], ids=["blocking", "async"])
def call(request):
    def make(function, *args, **kwargs):
        work = function(*args, async_op=request.param, **kwargs)
        if request.param:
            assert work.wait()

    return make


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "int64", "float16", "bfloat16", "float32", "float64"])
def test_all_reduce_of_each_type_with_each_operator(inputs, rank, dtype):
    every = inputs(1001, dtype=getattr(torch, dtype))
    folds = {"SUM": torch.add, "PRODUCT": torch.mul, "MAX": torch.maximum, "MIN": torch.minimum}
    for name, fold in folds.items():
        own = every[rank].clone()
        dist.all_reduce(own, getattr(ReduceOp, name))
        same(own, functools.reduce(fold, every))


def test_averages_and_premultiplied_sums(inputs, rank, ranks, call):
    every = inputs(77)
    own = every[rank].clone()
    call(dist.all_reduce, own, ReduceOp.AVG)
    same(own, sum(every) / ranks)
    for factor in (rank + 0.5, torch.tensor([rank + 0.5], device=own.device)):
        own = every[rank].clone()
        call(dist.all_reduce, own, dist._make_nccl_premul_sum(factor))
        same(own, sum(it * (index + 0.5) for index, it in enumerate(every)))


def test_truth_values_stay_0_or_1_and_complex_numbers_add(inputs, rank):
    every = inputs(99, dtype=torch.bool)
    for op, fold in [(ReduceOp.SUM, torch.logical_or), (ReduceOp.BAND, torch.logical_and)]:
        own = every[rank].clone()
        dist.all_reduce(own, op)
        same(own.view(torch.uint8), functools.reduce(fold, every).to(torch.uint8))
    every = [it * (1 + 2j) for it in inputs(9)]
    own = every[rank].clone()
    dist.all_reduce(own)
    same(own, sum(every))


@pytest.mark.parametrize("shape", [(), (0,), (3, 100_001)])
def test_scalars_and_empty_and_long_tensors(inputs, rank, shape, call):
    every = inputs(*shape)
    own = every[rank].clone()
    call(dist.all_reduce, own)
    same(own, sum(every))


def test_strided_tensors_whose_layout_differs_between_ranks(inputs, rank, call):
    every = inputs(6, 10)
    whole = every[rank].t().contiguous().t() if rank % 2 else every[rank].clone()
    call(dist.all_reduce, whole[:, ::2])
    same(whole[:, ::2], sum(every)[:, ::2])
    same(whole[:, 1::2], every[rank][:, 1::2])


def test_parameters_and_inference_tensors_are_written_too(inputs, rank):
    every = inputs(4, 5)
    parameter = torch.nn.Parameter(every[rank].clone().t())
    dist.broadcast(parameter, 1)
    same(parameter.detach(), every[1].t())
    with torch.inference_mode():
        own = every[rank].clone().t()
        dist.all_reduce(own)
    same(own, sum(every).t())


def test_broadcast_and_reduce(inputs, rank, call):
    every = inputs(33, dtype=torch.int16)
    own = every[rank].clone()
    call(dist.broadcast, own, 2)
    same(own, every[2])
    every = inputs(33)
    own = every[rank].clone()
    call(dist.reduce, own, 1)
    same(own, sum(every) if rank == 1 else every[rank])


def test_all_gather_and_reduce_scatter_of_one_tensor_in_both_placements(inputs, rank, ranks, call):
    every = inputs(ranks, 7)
    apart, whole = torch.empty_like(every[0]), every[rank].clone()
    for output, share in [(apart, every[rank][rank]), (whole, whole[rank])]:
        call(dist.all_gather_into_tensor, output, share)
        same(output, torch.stack([it[index] for index, it in enumerate(every)]))
    whole = every[rank].clone()
    for output in (torch.empty_like(whole[0]), whole[rank]):
        call(dist.reduce_scatter_tensor, output, whole)
        same(output, sum(every)[rank])


@pytest.mark.parametrize("growth", [0, 2], ids=["even", "uneven"])
def test_all_gather_and_reduce_scatter_of_lists(inputs, rank, ranks, growth, call):
    lengths = [3 + growth * index for index in range(ranks)]
    every = [it.split(lengths) for it in inputs(sum(lengths))]
    outputs = [torch.empty_like(it) for it in every[0]]
    call(dist.all_gather, outputs, every[rank][rank])
    same(outputs, [it[index] for index, it in enumerate(every)])
    call(dist.reduce_scatter, outputs[rank], list(every[rank]))
    same(outputs[rank], sum(it[rank] for it in every))


def test_gather_and_scatter(inputs, rank, call):
    every = inputs(2, 5)
    outputs = [torch.empty_like(it) for it in every]
    call(dist.gather, every[rank], outputs if rank == 3 else None, 3)
    if rank == 3:
        same(outputs, every)
    own = torch.empty_like(every[0])
    call(dist.scatter, own, every if rank == 2 else None, 2)
    same(own, every[rank])


def test_all_to_all_even_uneven_and_of_lists(inputs, rank, ranks, call):
    every = inputs(ranks, 5)
    output = torch.empty_like(every[0])
    call(dist.all_to_all_single, output, every[rank])
    same(output, torch.stack([it[rank] for it in every]))

    rows = [[(2 * sender + receiver) % 3 for receiver in range(ranks)] for sender in range(ranks)]
    sent = [it[: sum(own)].split(own) for it, own in zip(inputs(2 * ranks, 5), rows)]
    expected = [it[rank] for it in sent]
    output = torch.empty_like(torch.cat(expected))
    call(dist.all_to_all_single, output, torch.cat(sent[rank]), [it[rank] for it in rows], rows[rank])
    same(output, torch.cat(expected))
    outputs = [torch.empty_like(it) for it in expected]
    call(dist.all_to_all, outputs, list(sent[rank]))
    same(outputs, expected)


def test_sends_and_a_ring_of_long_ones_in_a_batch(inputs, rank, ranks):
    every = inputs(3 << 20)
    output, before = torch.empty_like(every[0]), (rank - 1) % ranks
    batch = [dist.P2POp(dist.isend, every[rank], (rank + 1) % ranks), dist.P2POp(dist.irecv, output, before)]
    for work in dist.batch_isend_irecv(batch):
        work.wait()
    same(output, every[before])
    if rank == 0:
        dist.send(every[0][:20:2], 2)
    elif rank == 2:
        dist.recv(output[:30:3], 0)
        same(output[:30:3], every[0][:20:2])


def test_each_work_of_a_batch_can_be_synchronized(inputs, rank, ranks):
    every = inputs(1 << 20)
    output, before = torch.empty_like(every[0]), (rank - 1) % ranks
    batch = [dist.P2POp(dist.irecv, output, before), dist.P2POp(dist.isend, every[rank], (rank + 1) % ranks)]
    works = dist.batch_isend_irecv(batch)
    works[0].synchronize()
    same(output, every[before])
    assert works[0].is_success()


def test_coalesced_calls(inputs, rank, device):
    firsts, seconds = inputs(5), inputs(1000)
    tensors = [firsts[rank].clone(), seconds[rank].clone()]
    with dist._coalescing_manager(device=device):
        for tensor in tensors:
            dist.all_reduce(tensor)
    same(tensors, [sum(firsts), sum(seconds)])


def test_objects_and_barriers(rank, ranks, call):
    gathered = [None] * ranks
    dist.all_gather_object(gathered, {"rank": "x" * rank})
    assert gathered == [{"rank": "x" * index} for index in range(ranks)]
    store = dist.distributed_c10d._get_default_store()
    made = store.add(f"barriers of {rank}", 1)
    call(dist.barrier)
    assert all(store.add(f"barriers of {other}", 0) >= made for other in range(ranks))


def test_async_calls_run_in_order_and_keep_their_tensors(inputs, rank, ranks):
    every = inputs(50_000)
    own, gathered = every[rank].clone(), every[0].new_empty(ranks * 50_000)
    works = [dist.all_reduce(own, async_op=True) for _ in range(3)]
    works.append(dist.all_gather_into_tensor(gathered, every[rank] + 1, async_op=True))
    # These would take the memory of that input, if it had been freed.
    for _ in range(8):
        torch.full_like(own, -1)
    (result,) = works[-1].get_future().wait()
    same(result, torch.cat(every) + 1)
    same(own, sum(every) * ranks**2)


def test_wrong_arguments_are_refused_and_leave_the_group_usable(inputs, rank, ranks):
    own = inputs(8)[rank]
    freed = own.clone()
    freed.untyped_storage().resize_(0)
    for message, wrong in {
        "equal parts": lambda: dist.all_gather_into_tensor(own.new_empty(8 * ranks - 1), own),
        "of one type": lambda: dist.all_gather_into_tensor(own.new_empty(8 * ranks).half(), own),
        "cannot reduce torch.int16": lambda: dist.all_reduce(own.short()),
        "with BXOR": lambda: dist.all_reduce(own.int(), ReduceOp.BXOR),
        "does not split": lambda: dist.all_to_all_single(own.clone(), own, [3] * ranks, [2] * ranks),
        "the list has 1 tensors": lambda: dist.all_gather([own.clone()], own),
        "freed": lambda: dist.all_reduce(freed),
        "overlap": lambda: dist.all_to_all_single(own[1 : 1 + ranks], own[:ranks]),
    }.items():
        with pytest.raises(ValueError, match=message):
            wrong()
    dist.all_reduce(own)
    same(own, sum(inputs(8)))
