"""The wheel's files: the command, the library, the module and its types."""

import ctypes
import importlib.metadata
import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import oxccl
from oxccl import _native


def output_of(*words):
    done = subprocess.run(words, check=False, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("command", [["oxccl"], [sys.executable, "-I", "-m", "oxccl"]])
def test_the_command_measures_and_reports_its_own_arguments(command):
    words = ["bench", "all_reduce", "--backend=host", "-g2", "--sizes=1K", "-J", "out.json"]
    assert "Out of bounds values : 0 OK" in output_of(*command, *words)
    assert json.loads(Path("out.json").read_text())["args"][1:] == words
    assert output_of(*command, "--version").split() == ["oxccl", oxccl.__version__]


def test_run_preloads_the_wheels_library_and_leaves_no_signal_ignored():
    script = "import ctypes; print(hasattr(ctypes.CDLL('libnccl.so.2'), 'ncclOxcclVersion'))"
    assert output_of("oxccl", "run", "--", sys.executable, "-c", script) == "True\n"
    assert output_of("oxccl", "run", "printenv", "LD_PRELOAD") == f"{oxccl.library().resolve()}\n"
    ignored = ["grep", "SigIgn", "/proc/self/status"]
    assert output_of("oxccl", "run", "--", *ignored) == output_of(*ignored)


def test_ctrl_c_ends_the_command():
    words = ["oxccl", "bench", "all_reduce", "--backend=host", "-g2", "--sizes=1M", "-n100000"]
    with subprocess.Popen(words, stdout=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            process.send_signal(signal.SIGINT)
            assert process.wait(timeout=60) == -signal.SIGINT
        finally:
            process.kill()


def test_the_module_leaves_nccls_names_to_nccl_and_needs_no_pytorch():
    symbols = output_of("nm", "--dynamic", "--defined-only", "--format=just-symbols", _native.__file__)
    assert symbols.split() == ["PyInit__native"]
    for file in (_native.__file__, oxccl.library()):
        needed = [line for line in output_of("readelf", "--dynamic", file).splitlines() if "NEEDED" in line]
        assert needed and not [line for line in needed for name in ("torch", "python", "cuda", "nccl") if name in line]
    assert "libnccl" not in output_of("readelf", "--dynamic", _native.__file__)
    assert output_of(sys.executable, "-c", "import oxccl, sys; print('torch' in sys.modules)") == "False\n"


def test_the_library_has_what_vllm_and_sglang_look_up():
    names = """GetErrorString GetVersion GetUniqueId CommInitRank CommInitRankConfig CommDestroy CommAbort AllReduce
        Reduce AllGather ReduceScatter Broadcast Send Recv GroupStart GroupEnd CommWindowRegister CommWindowDeregister
        CommSuspend CommResume MemAlloc MemFree"""
    library = ctypes.CDLL(oxccl.library())
    assert [name for name in names.split() if not hasattr(library, f"nccl{name}")] == []


def test_the_extras_nvrtc_is_found_without_an_active_environment(monkeypatch):
    try:
        packages = importlib.metadata.distribution("nvidia-cuda-nvrtc").locate_file("")
    except importlib.metadata.PackageNotFoundError:
        pytest.skip("the extra cu13 is not installed")
    for name in ("OXCCL_NVRTC", "VIRTUAL_ENV", "CONDA_PREFIX", "CUDA_HOME", "CUDA_PATH", "LD_LIBRARY_PATH"):
        monkeypatch.delenv(name, raising=False)
    doctor = subprocess.run(["oxccl", "doctor"], check=False, capture_output=True, text=True)
    assert f"{packages}/nvidia/cu13/lib" in doctor.stdout


def test_the_stubs_are_the_modules_and_users_get_the_types():
    pytest.importorskip("mypy")
    output_of(sys.executable, "-m", "mypy.stubtest", "oxccl._native")
    Path("user.py").write_text("import oxccl\nreveal_type(oxccl.generate('ring', 'reduce', 2).root)\n")
    assert '"int | None"' in output_of(sys.executable, "-m", "mypy", "--strict", "user.py").replace("builtins.", "")
