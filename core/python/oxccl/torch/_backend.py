"""The objects that PyTorch holds for a group."""

import sys
import warnings
from collections.abc import Mapping
from datetime import timedelta
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from oxccl.torch._collectives import Collectives, Tensors, Work
from oxccl.torch._group import Group, Options
from oxccl.torch._untraced import untraced


def _variables_of(function: str) -> Mapping[str, Any]:
    """Those of the nearest caller of that name, for what PyTorch before 2.16 does not pass on."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_name != function:
        frame = frame.f_back
    return frame.f_locals if frame else {}


@untraced
class _Common(Collectives):
    supports_coalescing = True
    supports_splitting = False

    def getBackendName(self) -> str:
        return "oxccl"

    def start_coalescing(self, device: torch.device | None = None) -> None:
        self.oxccl_group.start_coalescing()

    def end_coalescing(self, device: torch.device | None = None) -> Work:
        return self.oxccl_group.end_coalescing()

    def _get_sequence_number_for_group(self) -> int:
        return self.oxccl_group.collectives

    def set_timeout(self, timeout: timedelta) -> None:
        warnings.warn("an oxccl group keeps the timeout that it was made with", stacklevel=2)

    def abort(self) -> None:
        self.oxccl_group.abort()

    def shutdown(self) -> None:
        self.oxccl_group.shutdown()


class Backend(_Common, c10d.Backend):  # type: ignore[misc, unused-ignore]
    def __init__(self, group: Group, timeout: timedelta) -> None:
        c10d.Backend.__init__(self, group.rank, group.size)
        self.oxccl_group = group
        group.backend = self
        self._options = c10d.Backend.Options("oxccl", timeout=timeout)

    @property
    def options(self) -> Any:
        return self._options


@untraced
class ProcessGroup(_Common, dist.ProcessGroup):  # type: ignore[misc, unused-ignore]
    """Takes the place of the whole group before PyTorch 2.16.

    There a `Backend` cannot be written in Python, or its works never tell that they are completed.
    """

    def __init__(self, group: Group, device: torch.device | None) -> None:
        dist.ProcessGroup.__init__(self, group.rank, group.size)
        self.oxccl_group = group
        # With a `bound_device_id`, these releases' device meshes would try to split the group.
        self.oxccl_device = device
        self._name = self._description = ""

    _device_types = (torch.device("cpu"), torch.device("cuda"))
    _start_coalescing = _Common.start_coalescing
    _end_coalescing = _Common.end_coalescing

    def _get_backend(self, device: torch.device) -> "ProcessGroup":
        return self

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupName(self) -> str:
        return self._name

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def getGroupDesc(self) -> str:
        return self._description

    def send(self, tensors: Tensors, peer: int, tag: int = 0) -> Work:
        return self._in_its_batch(super().send, tensors, peer, tag)

    def recv(self, tensors: Tensors, peer: int, tag: int = 0) -> Work:
        return self._in_its_batch(super().recv, tensors, peer, tag)

    def _in_its_batch(self, transfer: Any, tensors: Tensors, peer: int, tag: int) -> Work:
        """Coalesces the calls of `batch_isend_irecv`, whose exchanges would deadlock one by one.

        These releases do that only for their own class, and tell others nothing. So the caller's frame must.
        """
        batch = _variables_of("batch_isend_irecv")
        # A release that coalesces by itself has no such list.
        if "reqs" not in batch:
            return transfer(tensors, peer, tag)
        if not batch["reqs"]:
            self.start_coalescing()
        work = transfer(tensors, peer, tag)
        if len(batch["reqs"]) + 1 == len(batch["p2p_op_list"]):
            self.end_coalescing()
        return work


def create(given: Any, options: object) -> Any:
    """Makes a rank of a group from PyTorch's `_DistributedBackendOptions` and the program's `pg_options`."""
    if not isinstance(options, Options | None):
        raise TypeError(f"the pg_options of an oxccl group must be oxccl.torch.Options, not {type(options).__name__}")
    group = Group(given.group_id, given.store, given.group_rank, given.group_size, given.timeout, options or Options())
    is_new = torch.__version__ >= "2.16.0.dev0"
    if is_new:
        device = given.process_group.bound_device_id
    else:
        inherited = getattr(dist.group.WORLD, "oxccl_device", None)
        device = _variables_of("_new_process_group_helper").get("device_id") or inherited
    # Where the devices are known, connect now, as NCCL does. PyTorch sends Python objects as CPU tensors.
    if device or not torch.cuda.device_count():
        group.connect_eagerly(torch.device("cpu"))
    if device:
        group.connect_eagerly(device)
    return Backend(group, given.timeout) if is_new else ProcessGroup(group, device)


def group_of(group: dist.ProcessGroup | None, device: torch.device) -> Group:
    group = group or dist.group.WORLD
    backend = group._get_backend(device) if isinstance(group, dist.ProcessGroup) else None
    # TORCH_DISTRIBUTED_DEBUG=DETAIL wraps each backend.
    backend = getattr(backend, "wrapped_pg", backend)
    if isinstance(backend, Collectives):
        return backend.oxccl_group
    raise ValueError(f"this rank is in no such group, or the group's backend for {device.type} is not oxccl")
