"""What programs do to their NCCL besides plain collectives. Each scenario must end, with right values.

    oxccl run -- python3 torch_scenarios.py [SCENARIO...]

It starts two processes for each scenario, with an empty kernel cache. On one GPU they need MPS, except
for the scenarios in which a peer dies: run those without it.
"""

import argparse
import ctypes
import os
import socket
import subprocess
import sys
import tempfile
import time
from datetime import timedelta

import torch
import torch.distributed as dist

RANKS = 2
SECONDS = 90


def filled(count, value, dtype=torch.float32):
    return torch.full((count,), value, dtype=dtype, device="cuda")


def expect(tensor, value):
    assert (tensor == value).all().item(), f"{tensor} is not all {value}"


def first_calls_behind_a_posted_receive(rank):
    """Each new type has a kernel to compile, which must not be loaded while the receive waits."""
    side, message = dist.new_group(), filled(1 << 22, rank)
    types = (torch.float64, torch.int32, torch.bfloat16)
    values = [filled(5000, rank, dtype) for dtype in types]
    dist.all_reduce(message.clone(), group=side)
    (dist.send if rank else dist.recv)(message.clone(), 1 - rank)
    torch.cuda.synchronize()
    receive = None if rank else dist.irecv(message, 1)
    # A kernel is compiled only once it has had some calls.
    for pause in [0] * 32 + [0.2] * 15:
        for each in values:
            dist.all_reduce(each, dist.ReduceOp.MAX, group=side)
        time.sleep(pause)
    (receive or dist.isend(message, 0)).wait()
    for each in (message, *values):
        expect(each, 1)


def compute_beside_many_posted_receives(rank):
    """Both ranks post more receives than there are SMs for, compute, and only then send."""
    groups = [[dist.new_group() for _ in range(3)] for _ in range(RANKS)]
    square = torch.ones(2048, 2048, device="cuda")
    expect(square @ square, 2048)
    sent, received = filled(1 << 21, rank), [filled(1 << 21, -1) for _ in groups[rank]]
    for receiver, own in enumerate(groups):
        for group in own:
            (dist.recv if receiver == rank else dist.send)(sent.clone(), 1 - rank, group)
    torch.cuda.synchronize()
    works = [dist.irecv(each, 1 - rank, group) for each, group in zip(received, groups[rank])]
    time.sleep(0.5)
    expect(square @ square, 2048)
    works += [dist.isend(sent, 1 - rank, group) for group in groups[1 - rank]]
    for work in works:
        work.wait()
    expect(torch.stack(received), 1 - rank)


def graphs_and_a_plain_call_on_three_streams(rank):
    tensors = [filled(300_000, 0) for _ in range(3)]
    graphs, streams = [torch.cuda.CUDAGraph() for _ in range(2)], [torch.cuda.Stream() for _ in tensors]
    dist.all_reduce(tensors[0])
    for graph, tensor in zip(graphs, tensors):
        with torch.cuda.graph(graph):
            dist.all_reduce(tensor)
    launches = [graphs[0].replay, graphs[1].replay, lambda: dist.all_reduce(tensors[2])]
    for step in range(50):
        for index, tensor in enumerate(tensors):
            tensor.fill_(100 * index + step + rank)
        torch.cuda.synchronize()
        for launch, stream in zip(launches, streams):
            with torch.cuda.stream(stream):
                launch()
        torch.cuda.synchronize()
        for index, tensor in enumerate(tensors):
            expect(tensor, 2 * (100 * index + step) + 1)


class Server:
    """An inference server's use of the library: ctypes and a graph, with no watchdog."""

    class Id(ctypes.Structure):
        _fields_ = (("bytes", ctypes.c_byte * 128),)

    def __init__(self, rank):
        self.nccl, self.comm, unique = ctypes.CDLL(None), ctypes.c_void_p(), self.Id()
        assert rank or self.nccl.ncclGetUniqueId(ctypes.byref(unique)) == 0
        box = [bytes(unique)]
        dist.broadcast_object_list(box, group=dist.new_group(backend="gloo"))
        unique = self.Id.from_buffer_copy(box[0])
        assert self.nccl.ncclCommInitRank(ctypes.byref(self.comm), RANKS, unique, rank) == 0
        self.values, self.graph = filled(4096, 1), torch.cuda.CUDAGraph()
        address, count = ctypes.c_void_p(self.values.data_ptr()), ctypes.c_size_t(4096)
        with torch.cuda.graph(self.graph):
            stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
            assert self.nccl.ncclAllReduce(address, address, count, 7, 0, self.comm, stream) == 0
        self.graph.replay()
        expect(self.values, RANKS)

    def replay_without_the_peer(self, rank):
        """The replay must not end, and the cause must be on standard error unasked."""
        if rank == 1:
            time.sleep(0.5)
            os._exit(0)
        with tempfile.TemporaryFile("w+") as errors:
            saved = os.dup(2)
            os.dup2(errors.fileno(), 2)
            self.graph.replay()
            time.sleep(3)
            os.dup2(saved, 2)
            errors.seek(0)
            assert "rank 1 is gone" in errors.read()
        assert not torch.cuda.current_stream().query()


def a_peer_dies_and_an_abort_releases_the_replay(rank):
    server = Server(rank)
    server.replay_without_the_peer(rank)
    assert server.nccl.ncclCommAbort(server.comm) == 0
    expect(filled(8, 1) + 1, 2)


def a_peer_dies_and_a_shrink_releases_the_replay(rank):
    server, alone = Server(rank), ctypes.c_void_p()
    server.replay_without_the_peer(rank)
    assert server.nccl.ncclCommShrink(server.comm, (ctypes.c_int * 1)(1), 1, ctypes.byref(alone), None, 1) == 0
    expect(filled(8, 1) + 1, 2)


def a_peer_dies_and_a_destroy_gives_the_error(rank):
    server, remote_error = Server(rank), 6
    server.replay_without_the_peer(rank)
    assert server.nccl.ncclCommDestroy(server.comm) == remote_error
    expect(filled(8, 1) + 1, 2)


def memory_is_deregistered_behind_a_posted_receive(rank):
    server, address, handle = Server(rank), ctypes.c_void_p(), ctypes.c_void_p()
    nccl, message, size = server.nccl, filled(1 << 20, rank), ctypes.c_size_t(8 << 20)
    (dist.send if rank else dist.recv)(message.clone(), 1 - rank)
    assert nccl.ncclMemAlloc(ctypes.byref(address), size) == 0
    assert nccl.ncclCommRegister(server.comm, address, size, ctypes.byref(handle)) == 0
    torch.cuda.synchronize()
    time.sleep(0.5)
    receive = None if rank else dist.irecv(message, 1)
    time.sleep(0.5)
    assert nccl.ncclCommDeregister(server.comm, handle) == 0
    assert nccl.ncclMemFree(address) == 0
    time.sleep(0.5)
    server.graph.replay()
    torch.cuda.current_stream().synchronize()
    (receive or dist.isend(message, 0)).wait()
    expect(message, 1)
    expect(server.values, RANKS**2)


SCENARIOS = {
    each.__name__: each
    for each in (
        first_calls_behind_a_posted_receive,
        compute_beside_many_posted_receives,
        graphs_and_a_plain_call_on_three_streams,
        memory_is_deregistered_behind_a_posted_receive,
        a_peer_dies_and_an_abort_releases_the_replay,
        a_peer_dies_and_a_shrink_releases_the_replay,
        a_peer_dies_and_a_destroy_gives_the_error,
    )
}


def play(name, rank):
    torch.cuda.set_device(rank % torch.cuda.device_count())
    dist.init_process_group("nccl", timeout=timedelta(hours=1))
    SCENARIOS[name](rank)
    torch.cuda.synchronize()
    if "dies" not in name:
        dist.barrier()
    # PyTorch's own teardown would wait for a peer that has died.
    os._exit(0)


def passes(name):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1]), "WORLD_SIZE": str(RANKS)}
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | job | {"OXCCL_CACHE_DIR": cache}
        command = [sys.executable, __file__, name]
        ranks = [subprocess.Popen(command, env=environment | {"RANK": str(rank)}) for rank in range(RANKS)]
        try:
            return all(rank.wait(SECONDS) == 0 for rank in ranks)
        except subprocess.TimeoutExpired:
            return False
        finally:
            for rank in ranks:
                rank.kill()
                rank.wait()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("words", nargs="*", metavar="SCENARIO", help="run only those whose name has one of these")
    words = parser.parse_args().words
    if not hasattr(ctypes.CDLL(None), "ncclOxcclVersion"):
        parser.error("oxccl is not loaded: start this with `oxccl run`")
    if "RANK" in os.environ:
        play(words[0], int(os.environ["RANK"]))
    names = [name for name in SCENARIOS if any(word in name for word in words or [""])]
    if not names:
        parser.error(f"the scenarios are {', '.join(SCENARIOS)}")
    outcomes = []
    for name in names:
        outcomes.append(passes(name))
        print(f"{'ok' if outcomes[-1] else 'FAILED'}: {name}", flush=True)
    sys.exit(not all(outcomes))


if __name__ == "__main__":
    main()
