"""All-reduce, residual and RMSNorm as one call, and as the operator `torch.ops.oxccl.all_reduce_norm`."""

from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from oxccl.torch._backend import group_of
from oxccl.torch._batch import Batch

_TYPES = (torch.float16, torch.bfloat16, torch.float32)


@dataclass(frozen=True)
class Addresses:
    """A norm as the library takes it."""

    row_length: int
    weight: int = 0
    weight_bias: float = 0.0
    epsilon: float = 0.0
    residual: int | None = None
    residual_out: int | None = None
    fp8: tuple[int, int, bool] | None = None
    """The output, the scales, and whether those are dynamic."""


def all_reduce_norm(
    input: Tensor,
    weight: Tensor,
    residual: Tensor | None = None,
    *,
    eps: float = 1e-6,
    weight_bias: float = 0.0,
    out: Tensor | None = None,
    fp8_out: Tensor | None = None,
    scale: Tensor | None = None,
    scales_out: Tensor | None = None,
    group: dist.ProcessGroup | None = None,
) -> Tensor:
    """Sums `input` over the ranks, adds the sum to `residual` in place, and normalises the rows of that.

    The result overwrites `out`, or else `input`. With `out` and no residual, the sum overwrites `input`. The
    norm's gain is `weight_bias + weight`. `fp8_out` gets the result divided by the one `scale`, or by a scale
    for each row, which goes to `scales_out`. It runs on the current stream, and has no gradient.
    """
    name = "" if group is None else group.group_name
    _operator(input, weight, residual, out, fp8_out, scale, scales_out, eps, weight_bias, name)
    return input if out is None else out


def _check(
    input: Tensor,
    weight: Tensor,
    residual: Tensor | None,
    out: Tensor | None,
    fp8_out: Tensor | None,
    scale: Tensor | None,
    scales_out: Tensor | None,
    *_: object,
) -> None:
    if input.dtype not in _TYPES or not input.dim():
        raise ValueError(f"a norm takes rows of float16, bfloat16 or float32, not {list(input.shape)} x {input.dtype}")
    if (scale is not None) + (scales_out is not None) != (fp8_out is not None):
        raise ValueError("fp8_out goes with either scale or scales_out")
    shapes = [
        ("weight", weight, input.shape[-1:], input.dtype),
        ("residual", residual, input.shape, input.dtype),
        ("out", out, input.shape, input.dtype),
        ("fp8_out", fp8_out, input.shape, torch.float8_e4m3fn),
    ]
    for name, tensor, shape, dtype in shapes:
        if tensor is not None and (tensor.shape != shape or tensor.dtype != dtype):
            raise ValueError(f"{name} must be {list(shape)} x {dtype}, not {list(tensor.shape)} x {tensor.dtype}")
    for name, tensor, count in (("scale", scale, 1), ("scales_out", scales_out, input.numel() // max(len(weight), 1))):
        if tensor is not None and (tensor.numel() != count or tensor.dtype != torch.float32):
            raise ValueError(f"{name} must hold {count} x {torch.float32}, not {tensor.numel()} x {tensor.dtype}")


@torch.library.custom_op("oxccl::all_reduce_norm", mutates_args=("input", "residual", "out", "fp8_out", "scales_out"))  # type: ignore[untyped-decorator, unused-ignore]
def _operator(
    input: Tensor,
    weight: Tensor,
    residual: Tensor | None,
    out: Tensor | None,
    fp8_out: Tensor | None,
    scale: Tensor | None,
    scales_out: Tensor | None,
    eps: float,
    weight_bias: float,
    group_name: str,
) -> None:
    _check(input, weight, residual, out, fp8_out, scale, scales_out)
    batch = Batch(input.device)
    source = batch.buffer([input], reads=True, writes=out is None or residual is None)
    old = None if residual is None else batch.buffer([residual], reads=True, writes=True).data_ptr()
    new = source.data_ptr() if residual is None and out is not None else old
    fp8 = None
    if fp8_out is not None and scale is not None:
        fp8 = batch.sink(fp8_out).data_ptr(), batch.source(scale).data_ptr(), False
    elif fp8_out is not None and scales_out is not None:
        fp8 = batch.sink(fp8_out).data_ptr(), batch.sink(scales_out).data_ptr(), True
    norm = Addresses(len(weight), batch.source(weight).data_ptr(), weight_bias, eps, old, new, fp8)
    batch.call("all_reduce", source, source if out is None else batch.sink(out), norm=norm)
    group = dist.distributed_c10d._resolve_process_group(group_name) if group_name else None  # type: ignore[arg-type, unused-ignore]
    group_of(group, input.device).submit(batch, is_async=False)


_operator.register_fake(_check)
