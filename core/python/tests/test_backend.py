"""Starts jobs on the PyTorch backend. Ranks that share a GPU need MPS."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")

HERE = Path(__file__).parent
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])


def output_of(*words):
    job = subprocess.run(words, check=False, capture_output=True, text=True, timeout=1500)
    assert job.returncode == 0, job.stdout + job.stderr
    return job.stdout


@on_each_device
def test_four_ranks(device, monkeypatch):
    monkeypatch.setenv("OXCCL_TEST_DEVICE", device)
    # Some of the tests fail a group and go on.
    monkeypatch.setenv("TORCH_NCCL_ASYNC_ERROR_HANDLING", "0")
    names = ["collectives", "training", "all_to_all_v", "norm", "groups", *(["streams"] if device == "cuda" else [])]
    files = [HERE / f"ranks/test_{name}.py" for name in names]
    options = ["-xq", "--tb=short", "--show-capture=no", "--disable-warnings", "-p", "no:cacheprovider"]
    output = output_of(*TORCHRUN, "--nproc-per-node=4", "-m", "pytest", *options, *files)
    assert output.count(" passed") == 4, output


@on_each_device
def test_the_example_times_both_backends_under_the_preload_too(device):
    example = [HERE.parent / "examples/step_time.py", f"--device={device}", "--width=32", "--steps=2"]
    output = output_of("oxccl", "run", "--", *TORCHRUN, "--nproc-per-node=2", *example)
    rows = {words[0]: words for words in map(str.split, output.splitlines()) if "loss" in words}
    assert list(rows) == ["nccl" if device == "cuda" else "gloo", "oxccl"], output
    first, second = (float(words[-1]) for words in rows.values())
    assert first == pytest.approx(second, rel=1e-4)


PROLOGUE = """
import os, sys, torch, torch.distributed as dist
rank, device = int(sys.argv[1]), torch.device(sys.argv[2])
if device.type == "cuda":
    torch.cuda.set_device(rank % torch.cuda.device_count())
dist.init_process_group("oxccl", "file://" + os.path.abspath("store"), rank=rank, world_size=2)
own = torch.ones(1 << 16, device=device)
dist.all_reduce(own)
assert own[0].item() == 2
"""


@pytest.fixture
def pair():
    """Starts two ranks with no launcher, which would end one when the other fails."""
    started = []

    def start(device, script):
        for rank in "01":
            words = [sys.executable, "-c", PROLOGUE + script, rank, device]
            pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
            started.append(subprocess.Popen(words, text=True, **pipes))
        return started

    yield start
    for process in started:
        process.kill()
        process.wait()


@on_each_device
def test_a_killed_peer_ends_a_rank_before_it_uses_the_result(pair, device, monkeypatch):
    monkeypatch.delenv("TORCH_NCCL_ASYNC_ERROR_HANDLING", raising=False)
    script = "rank and os.kill(os.getpid(), 9)\ndist.all_reduce(own)\nprint(own[0].item())"
    survivor, _ = pair(device, script)
    output, errors = survivor.communicate(timeout=300)
    assert (survivor.returncode, output) == (1, "") and "rank 1" in errors, errors


def test_the_watchdog_of_gpu_ranks_ends_a_process_that_does_not_look(pair):
    script = """
from oxccl.torch._backend import group_of
group_of(None, device).queue(device).rank.watch(ends_process=True)
dist.distributed_c10d._get_default_store().set(f"{rank}", "")
dist.distributed_c10d._get_default_store().wait(["0", "1"])
dist.all_reduce(own[rank:], async_op=True)
sys.stdin.read()
"""
    for process in pair("cpu", script):
        assert process.wait(timeout=300) == 1
        assert "oxccl ends the process" in process.stderr.read()


def test_ranks_may_fork_and_exit_without_destroying_their_group(pair):
    script = """
if os.fork() == 0:
    sys.exit()
os.wait()
for _ in range(20):
    dist.broadcast(own, 0)
"""
    for process in pair("cpu", script):
        _, errors = process.communicate(timeout=300)
        assert process.returncode == 0 and "OXCCL" not in errors and "Traceback" not in errors, errors


def test_ctrl_c_ends_a_wait_for_a_peer(pair):
    waiting, _ = pair("cpu", "work = dist.irecv(own, 1 - rank)\nprint(flush=True)\nwork.wait()")
    assert waiting.stdout.readline() == "\n"
    os.kill(waiting.pid, signal.SIGINT)
    _, errors = waiting.communicate(timeout=60)
    assert waiting.returncode == -signal.SIGINT and "KeyboardInterrupt" in errors, errors
