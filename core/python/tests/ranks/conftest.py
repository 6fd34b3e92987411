"""Every rank of a torchrun job runs these tests in step. Only test_groups.py imports oxccl."""

import os
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist


@pytest.fixture(scope="session", autouse=True)
def device():
    device = torch.device(os.environ["OXCCL_TEST_DEVICE"])
    if device.type == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        torch.cuda.set_device(device)
    dist.init_process_group("oxccl", timeout=timedelta(minutes=5))
    yield device
    dist.destroy_process_group()


@pytest.fixture
def rank():
    return dist.get_rank()


@pytest.fixture
def ranks():
    return dist.get_world_size()


@pytest.fixture
def compiler(device):
    """For the CPU, Inductor spends a minute on C++."""
    return os.environ.get("OXCCL_TEST_COMPILER", "inductor" if device.type == "cuda" else "aot_eager")
