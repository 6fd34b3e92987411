"""Turns tensors into the library's calls."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from oxccl import _native

Call = tuple[str, int, int, int, str, str, int, int, object]
Transfer = tuple[bool, int, int, int]
Copies = list[tuple[Tensor, Tensor]]

# The library's type for each of PyTorch's that it can reduce, and how many make one element.
_TYPES = {
    torch.bool: ("uint8", 1),
    torch.int8: ("int8", 1),
    torch.uint8: ("uint8", 1),
    torch.int32: ("int32", 1),
    torch.uint32: ("uint32", 1),
    torch.int64: ("int64", 1),
    torch.uint64: ("uint64", 1),
    torch.float8_e4m3fn: ("f8e4m3", 1),
    torch.float8_e5m2: ("f8e5m2", 1),
    torch.float16: ("half", 1),
    torch.bfloat16: ("bfloat16", 1),
    torch.float32: ("float", 1),
    torch.float64: ("double", 1),
    torch.complex32: ("half", 2),
    torch.complex64: ("float", 2),
    torch.complex128: ("double", 2),
}
_COMPLEX_OPERATORS = {"SUM": "sum", "AVG": "avg", "PREMUL_SUM": "mulsum"}
_OPERATORS = {**_COMPLEX_OPERATORS, "PRODUCT": "prod", "MIN": "min", "MAX": "max"}
# A sum of truth values must stay 0 or 1.
_BOOL_OPERATORS = {"SUM": "max", "MAX": "max", "BOR": "max", "PRODUCT": "min", "MIN": "min", "BAND": "min"}


def element_type(dtype: torch.dtype) -> tuple[str, int]:
    """Types that cannot be reduced still move, as bytes."""
    return _TYPES.get(dtype) or ("uint8", dtype.itemsize)


def copy(copies: Copies) -> None:
    if copies:
        # This mode may write to any tensor, whichever mode made it and whether or not it has a gradient.
        with torch.inference_mode():
            for target, source in copies:
                target.copy_(source)


class Batch:
    """Calls that are launched together, and the copies for tensors that the library cannot take as they are.

    Every address that reaches the library comes from here, with a length that the tensor has.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.before: Copies = []
        self.calls: list[Call] = []
        self.transfers: list[Transfer] = []
        self.after: Copies = []
        self.tensors: list[Tensor] = []
        """All whose memory must last until the batch has run."""
        self.results: list[Tensor] = []

    def extend(self, other: "Batch") -> None:
        if other.device != self.device:
            raise ValueError(f"coalesced calls must be on one device, not on {self.device} and {other.device}")
        self.before += other.before
        self.calls += other.calls
        self.transfers += other.transfers
        self.after += other.after
        self.tensors += other.tensors
        self.results += other.results

    def enqueue(self, rank: _native.Rank, stream: int) -> None:
        rank.enqueue(self.calls, self.transfers, stream)

    def _take(self, tensor: Tensor) -> None:
        if tensor.device != self.device:
            raise ValueError(f"a call's tensors must be on one device, not on {self.device} and {tensor.device}")
        if tensor.layout != torch.strided:
            raise ValueError(f"oxccl takes only dense tensors, not {tensor.layout}")
        # Sharded training frees the storage of tensors that live on.
        if tensor.numel() and not tensor.untyped_storage().nbytes():
            raise ValueError("the tensor's storage has been freed")
        self.tensors.append(tensor)

    def buffer(self, parts: Sequence[Tensor], *, reads: bool = False, writes: bool = False) -> Tensor:
        """Memory that holds the elements of `parts` one after another."""
        first = parts[0]
        for part in parts:
            self._take(part)
            if part.dtype != first.dtype:
                raise ValueError(f"a call's tensors must have one type, not {first.dtype} and {part.dtype}")
        if writes:
            self.results += parts
        if len(parts) == 1 and first.is_contiguous() and not (first.is_conj() or first.is_neg()):
            return first
        lengths = [part.numel() for part in parts]
        flat = torch.empty(sum(lengths), dtype=first.dtype, device=self.device)
        self.tensors.append(flat)
        for part, piece in zip(parts, flat.split(lengths), strict=True):
            if reads:
                self.before.append((piece.view(part.shape), part))
            if writes:
                self.after.append((part, piece.view(part.shape)))
        return flat

    def source(self, *parts: Tensor) -> Tensor:
        return self.buffer(parts, reads=True)

    def sink(self, *parts: Tensor) -> Tensor:
        return self.buffer(parts, writes=True)

    def call(
        self,
        collective: str,
        source: Tensor | None,
        sink: Tensor | None,
        shares: tuple[int, int] = (1, 1),
        *,
        op: ReduceOp | None = None,
        root: int = 0,
        norm: object = None,
    ) -> None:
        """Adds a collective on buffers, which hold so many `shares`. Off the root, one may be absent."""
        buffers = [(it, number) for it, number in zip((source, sink), shares, strict=True) if it is not None]
        dtype, count = buffers[0][0].dtype, buffers[0][0].numel() // buffers[0][1]
        if any(it.dtype != dtype or it.numel() != count * number for it, number in buffers):
            found = " and ".join(f"{it.numel()} x {it.dtype}" for it, _ in buffers)
            raise ValueError(
                f"the input and output of {collective} must hold {shares[0]} and {shares[1]} equal parts "
                f"of one type, but are {found}"
            )
        name, scale = element_type(dtype)
        operator, scalar = ("sum", 0) if op is None else self._operator(op, dtype)
        start, end = (0 if it is None else it.data_ptr() for it in (source, sink))
        self.calls.append((collective, start, end, count * scale, name, operator, scalar, root, norm))

    def _operator(self, op: Any, dtype: torch.dtype) -> tuple[str, int]:
        """The library's operator, and the address of its scalar."""
        known = _BOOL_OPERATORS if dtype == torch.bool else _COMPLEX_OPERATORS if dtype.is_complex else _OPERATORS
        name = op.op.name
        if dtype not in _TYPES or name not in known:
            raise ValueError(f"oxccl cannot reduce {dtype} with {name}")
        if name != "PREMUL_SUM":
            return known[name], 0
        _, factor = op.__getstate__()
        if isinstance(factor, Tensor):
            scalar = factor.reshape(1).to(self.device, dtype.to_real())
        else:
            scalar = torch.full((1,), factor, dtype=dtype.to_real(), device=self.device)
        return known[name], self.source(scalar).data_ptr()

    def transfer(self, buffer: Tensor, peer: int, *, sends: bool) -> None:
        self.transfers.append((sends, peer, buffer.data_ptr(), buffer.numel() * buffer.element_size()))
