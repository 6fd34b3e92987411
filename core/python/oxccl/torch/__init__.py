"""The "oxccl" backend of `torch.distributed`. PyTorch finds it by itself, so import this only for what is below."""

from dataclasses import dataclass

import torch
import torch.distributed as dist

from oxccl._register import register
from oxccl.torch._all_to_all_v import all_to_all_v
from oxccl.torch._backend import group_of
from oxccl.torch._batch import element_type
from oxccl.torch._group import Options
from oxccl.torch._norm import Addresses, all_reduce_norm

__all__ = ["Choice", "Options", "all_reduce_norm", "all_to_all_v", "explain"]

register()


@dataclass(frozen=True)
class Choice:
    """What serves a call."""

    algorithm: str
    """The name of a schedule or of a built-in."""
    protocol: str
    blocks: int
    passed_over: tuple[tuple[str, str], ...]
    """Each schedule that does not serve the call, with the reason."""
    unfused: str | None = None
    """Why the call's norm is a kernel of its own, if it is."""


def explain(
    collective: str, share: torch.Tensor, group: dist.ProcessGroup | None = None, *, root: int = 0, norm: bool = False
) -> Choice:
    """What would serve a `collective`, such as "all_reduce", on tensors like `share`, which is one rank's part.

    With `norm`, the call is `all_reduce_norm`. It makes no call. But if it is the group's first use of the tensor's
    device, all ranks must take part.
    """
    name, scale = element_type(share.dtype)
    rank = group_of(group, share.device).queue(share.device).rank
    rows = Addresses(share.shape[-1]) if norm else None
    call = collective, 0, 0, share.numel() * scale, name, "sum", 0, root, rows
    algorithm, protocol, blocks, passed, unfused = rank.explain(call)
    return Choice(algorithm, protocol, blocks, tuple(passed), unfused)
