"""All-to-all-v whose counts stay on the device, as the custom op `oxccl::all_to_all_v`."""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from oxccl import _native
from oxccl.torch._backend import group_of
from oxccl.torch._batch import Batch, element_type


class _Exchange(Batch):
    """A batch of one all-to-all-v. The `results` are contiguous."""

    def __init__(self, rows: Tensor, counts: Tensor, results: tuple[Tensor, Tensor, Tensor]) -> None:
        super().__init__(rows.device)
        output, received, offsets = map(self.sink, results)
        self._buffers = [(self.source(rows).data_ptr(), len(rows)), (output.data_ptr(), len(output))]
        self._arrays = [it.data_ptr() for it in (self.source(counts), received, offsets)]
        name, scale = element_type(rows.dtype)
        self._row = (math.prod(rows.shape[1:]) * scale, name)

    def enqueue(self, rank: _native.Rank, stream: int) -> None:
        rank.all_to_all_v(self._buffers, self._arrays, self._row, stream)


def _results(rows: Tensor, counts: Tensor, capacity: int, group_name: str) -> tuple[Tensor, Tensor, Tensor]:
    if rows.dim() == 0 or capacity < 0:
        raise ValueError(f"all_to_all_v needs rows and a capacity from 0, not shape {tuple(rows.shape)} and {capacity}")
    if counts.dtype != torch.int64 or counts.dim() != 1 or counts.device != rows.device:
        raise ValueError(
            f"the counts must be a vector of torch.int64 on {rows.device}, "
            f"not {tuple(counts.shape)} x {counts.dtype} on {counts.device}"
        )
    return rows.new_empty((capacity, *rows.shape[1:])), counts.new_empty(counts.shape), counts.new_empty(counts.shape)


def _run(rows: Tensor, counts: Tensor, capacity: int, group_name: str) -> tuple[Tensor, Tensor, Tensor]:
    results = _results(rows, counts, capacity, group_name)
    resolve: Any = dist.distributed_c10d._resolve_process_group
    group = group_of(resolve(group_name) if group_name else None, rows.device)
    if len(counts) != group.size:
        raise ValueError(f"all_to_all_v on {group.size} ranks needs as many counts, not {len(counts)}")
    if group.held is not None:
        raise ValueError("all_to_all_v cannot be coalesced with other calls")
    group.submit(_Exchange(rows, counts, results), is_async=False)
    group.collectives += 1
    return results


def _save(ctx: Any, inputs: tuple[Tensor, Tensor, int, str], output: tuple[Tensor, Tensor, Tensor]) -> None:
    rows, counts, _, ctx.group_name = inputs
    ctx.rows = rows.shape[0]
    ctx.save_for_backward(counts, output[1])


def _backward(ctx: Any, gradient: Tensor, *_: Tensor) -> tuple[Tensor, None, None, None]:
    sent, received = ctx.saved_tensors
    returned = _op(gradient, received, ctx.rows, ctx.group_name)[0]
    was_sent = torch.arange(ctx.rows, device=sent.device) < sent.sum()
    return torch.where(was_sent.view(-1, *[1] * (returned.dim() - 1)), returned, 0), None, None, None


_op = torch.library.custom_op("oxccl::all_to_all_v", _run, mutates_args=())
_op.register_fake(_results)
_op.register_autograd(_backward, setup_context=_save)


def all_to_all_v(
    rows: Tensor, counts: Tensor, capacity: int, group: dist.ProcessGroup | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """Gives each rank r the next `counts[r]` of `rows`. The host never reads the counts, which are `torch.int64`.

    Returns a tensor of `capacity` rows that begins with those of all ranks in rank order, how many each rank has sent,
    and the row at which each rank's begin. The other rows are uninitialised. To send the rows back, pass the second
    result as the counts. The call is differentiable, and runs on the current stream.

    A count that is negative or does not fit fails the group, with the rank and the count.
    """
    results: tuple[Tensor, Tensor, Tensor] = _op(rows, counts, capacity, "" if group is None else group.group_name)
    return results
