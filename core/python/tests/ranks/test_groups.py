"""Groups of their own: beside other backends, with schedules, and failing."""

import os
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import oxccl
import oxccl.torch

# With a timeout, a wait for CUDA tensors blocks the host as one for CPU tensors does.
PATIENCE = timedelta(minutes=2)


@pytest.fixture
def ones(device):
    return torch.ones(1000, device=device)


@pytest.fixture
def group(ones):
    group = dist.new_group(backend="oxccl")
    dist.all_reduce(ones.clone(), group=group, async_op=True).wait(PATIENCE)
    dist.barrier()
    yield group
    dist.barrier()
    group.abort()
    dist.destroy_process_group(group)


def test_beside_pytorchs_own_backend(rank, ranks, device):
    if device.type == "cuda" and torch.cuda.device_count() < ranks and not os.getenv("NCCL_MULTI_RANK_GPU_ENABLE"):
        pytest.skip("NCCL needs a GPU for each rank, or from 2.30 on NCCL_MULTI_RANK_GPU_ENABLE=1")
    theirs = dist.new_group(backend="nccl" if device.type == "cuda" else "gloo")
    own = torch.randn(10_000, generator=torch.Generator().manual_seed(rank)).to(device)
    other = own.clone()
    works = [dist.all_reduce(own, async_op=True), dist.all_reduce(other, group=theirs, async_op=True)]
    assert all(work.wait() for work in works)
    torch.testing.assert_close(own, other)
    with pytest.raises(ValueError, match="is not oxccl"):
        oxccl.torch.explain("all_reduce", own, theirs)
    dist.destroy_process_group(theirs)


def test_pytorchs_debug_wrapper_takes_the_backend(ranks, ones):
    dist.set_debug_level(dist.DebugLevel.DETAIL)
    group = dist.new_group(backend="oxccl")
    dist.set_debug_level(dist.DebugLevel.OFF)
    dist.all_reduce(ones, group=group)
    assert ones.unique().item() == ranks
    assert oxccl.torch.explain("all_reduce", ones, group).blocks >= 1
    dist.destroy_process_group(group)


def test_some_of_the_ranks(rank, ones):
    groups = [dist.new_group(members, backend="oxccl") for members in ([0, 1, 3], [2])]
    own = ones * 10**rank
    dist.all_reduce(own, group=groups[rank == 2])
    assert own.unique().item() == (100 if rank == 2 else 1011)
    dist.destroy_process_group(groups[rank == 2])


def test_a_group_that_knows_its_device_may_begin_with_sends(rank, ones):
    group = dist.new_group(backend="oxccl", device_id=ones.device if ones.is_cuda else None)
    own, objects = ones * rank, [rank]
    if rank == 1:
        dist.send(own, 2, group)
        dist.send_object_list(objects, 2, group)
    elif rank == 2:
        dist.recv(own, 1, group)
        dist.recv_object_list(objects, 1, group)
        assert (own.unique().item(), objects) == (1, [1])
    dist.barrier()
    dist.destroy_process_group(group)


def test_lone_sends_of_a_lazy_group_neither_need_nor_hold_up_its_other_calls(rank, ones, monkeypatch):
    with monkeypatch.context() as patch:
        # Without a GPU, groups would connect at creation.
        patch.setattr(torch.cuda, "device_count", lambda: 1)
        group = dist.new_group(backend="oxccl")
    own, total = ones * rank, ones.clone()
    # A chain, whose inner ranks are the higher of one pair and the lower of another.
    if rank in (2, 3):
        dist.recv(own, rank - 1, group)
    if rank in (1, 2):
        dist.send(own, rank + 1, group)
    assert own.unique().item() == min(rank, 1)
    dist.all_reduce(total, group=group)
    reply = ones * 7
    early = dist.irecv(own, 2, group) if rank == 1 else None
    dist.all_reduce(total, group=group, async_op=True).wait(PATIENCE)
    if rank == 2:
        dist.send(reply, 1, group)
    if early:
        early.wait(PATIENCE)
        assert own.unique().item() == 7
    assert total.unique().item() == 16
    dist.barrier()
    dist.destroy_process_group(group)


def test_a_tag_is_refused_on_cpu_tensors(group, rank):
    for transfer in (dist.send, dist.recv):
        with pytest.raises(ValueError, match="cannot follow the tag 5"):
            transfer(torch.ones(3), rank ^ 1, group, tag=5)


def test_a_group_runs_its_own_schedules_and_no_other_group_does(rank, ranks, device, tmp_path):
    builder, Chunk = oxccl.Builder(ranks), oxccl.Chunk
    builder.copy(Chunk.input(ranks - 1), Chunk.output(ranks - 1))
    for it in reversed(range(ranks - 1)):
        builder.add(Chunk.output(it + 1), Chunk.input(it), Chunk.output(it))
        builder.end_round()
    for it in range(1, ranks):
        builder.copy(Chunk.output(0), Chunk.output(it))
    downward = builder.build("downward", "all_reduce").with_sizes(most="1K")
    oxccl.generate("tree", "all_reduce", ranks).save(tmp_path / "tree.xml")
    group = dist.new_group(backend="oxccl", pg_options=oxccl.torch.Options([downward, tmp_path / "tree.xml"]))

    # The 1 survives only if the last two ranks' terms cancel first.
    own = torch.full((256,), [1.0, 0.0, 1e30, -1e30][rank], device=device)
    usual = own.clone()
    dist.all_reduce(own, group=group)
    dist.all_reduce(usual)
    assert (own.unique().item(), usual.unique().item()) == (1, 0)
    assert oxccl.torch.explain("all_reduce", own, group).algorithm == "downward"
    longer = oxccl.torch.explain("all_reduce", own.repeat(2), group)
    assert (longer.algorithm, [name for name, _ in longer.passed_over]) == ("tree_all_reduce", ["downward"])
    dist.destroy_process_group(group)


def test_ranks_with_different_schedules_all_fail(rank, ranks, ones):
    options = oxccl.torch.Options([oxccl.generate("ring", "all_reduce", ranks, channels=1 + rank % 2)])
    with pytest.raises(dist.DistBackendError, match="ranks differ in the schedule"):
        dist.all_reduce(ones, group=dist.new_group(backend="oxccl", pg_options=options))


def test_an_async_call_returns_before_its_peers_have_called(group, rank, ranks, ones):
    store = dist.distributed_c10d._get_default_store()
    if rank == 0:
        work = dist.all_reduce(ones, group=group, async_op=True)
        assert not work.is_completed()
        store.set("asked", "")
    else:
        store.wait(["asked"])
        work = dist.all_reduce(ones, group=group, async_op=True)
    assert work.wait(PATIENCE) and work.is_completed()
    assert ones.unique().item() == ranks


def test_a_futures_callback_may_wait_for_a_call_of_its_own(group, ranks, ones):
    def again(future):
        return dist.all_reduce(future.value()[0], group=group, async_op=True).get_future().wait()[0]

    result = dist.all_reduce(ones, group=group, async_op=True).get_future().then(again).wait()
    assert result.unique().item() == ranks**2


def assert_failed(work, message):
    for ask in (lambda: work.wait(PATIENCE), work.is_completed, lambda: work.get_future().wait(), work.wait):
        with pytest.raises(RuntimeError, match=message):
            ask()


def test_ranks_that_differ_all_fail_with_both_calls(group, rank, ones):
    with pytest.raises(dist.DistBackendError, match=r"all_reduce\(999 x float"):
        dist.all_reduce(ones[: 999 if rank == 1 else 1000], group=group, async_op=True).wait(PATIENCE)
    group.abort()


def test_the_groups_timeout_names_the_rank_that_does_not_call(rank, ones):
    dist.barrier()
    group = dist.new_group(backend="oxccl", timeout=timedelta(seconds=4))
    dist.all_reduce(ones, group=group, async_op=True).wait(PATIENCE)
    dist.barrier()
    if rank != 2:
        assert_failed(dist.all_reduce(ones, group=group, async_op=True), "rank 2 is at fault")
        group.abort()
    dist.barrier()
    group.abort()
    dist.destroy_process_group(group)


def test_an_abort_ends_a_pending_call_and_refuses_later_ones(group, rank, ones):
    if rank == 0:
        work = dist.all_reduce(ones, group=group, async_op=True)
        group.abort()
        assert_failed(work, "aborted")
        with pytest.raises(dist.DistBackendError, match="aborted"):
            dist.all_reduce(ones, group=group)


def test_a_wait_that_times_out_aborts(group, rank, ones):
    if rank == 0:
        work = dist.all_reduce(ones, group=group, async_op=True)
        with pytest.raises(dist.DistBackendError, match="has not ended within 0.2 s"):
            work.wait(timedelta(seconds=0.2))
        assert_failed(work, "aborted")


def test_ddp_raises_when_its_gradients_fail(group, rank, ones):
    if ones.is_cuda:
        pytest.skip("on a GPU the host goes on, and the watchdog reports the failure")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1000, 1), process_group=group)
    loss = model(ones).sum()
    # A rank that is still in an earlier call would fail there.
    dist.barrier()
    with pytest.raises(RuntimeError, match="differ in collective"):
        dist.all_reduce(ones, group=group) if rank == 0 else loss.backward()
