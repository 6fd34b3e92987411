"""These tests are of the installed package. `run` builds and installs it first."""

import os
import signal
import sys
from pathlib import Path

import pytest

# Each rank of a job runs these itself, when test_backend.py names them.
collect_ignore = ["ranks"]


@pytest.fixture(autouse=True)
def surroundings(request, monkeypatch, tmp_path):
    """A folder outside the checkout, no Rust, and traffic only on loopback."""
    if "RANK" in os.environ:
        return
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", os.pathsep.join([str(Path(sys.executable).parent), "/usr/bin", "/bin"]))
    for name in ("NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"):
        monkeypatch.setenv(name, "lo")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


@pytest.fixture(autouse=True, scope="session")
def ctrl_c():
    """A shell's background job starts with the signal ignored, and so would its children."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
