"""The calls of a PyTorch backend, under the names by which PyTorch looks for them."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from oxccl.torch._batch import Batch
from oxccl.torch._group import Group
from oxccl.torch._untraced import untraced

T = TypeVar("T")
Tensors = Sequence[Tensor]
Work = Any
"""A `torch.distributed.Work`, or None after a call that is not async."""

_SUM = dist.ReduceOp(dist.ReduceOp.SUM)


def _only(items: Sequence[T]) -> T:
    if isinstance(items, Tensor) or len(items) != 1:
        raise ValueError("a rank must give a list of one tensor, or of one list of tensors")
    return items[0]


def _op(opts: Any) -> Any:
    return _SUM if opts is None else opts.reduceOp


def _pieces(buffer: Tensor, like: Tensor, rows: Sequence[int], ranks: int) -> Tensors:
    """Cuts a buffer into so many `rows` of `like` for each rank, or evenly if there are none."""
    length = len(like) if like.dim() else 1
    rows = rows or [length // ranks] * ranks
    if len(rows) != ranks or min(rows) < 0 or sum(rows) != length:
        raise ValueError(f"{list(rows)} does not split {length} rows among {ranks} ranks")
    return list(buffer.view(-1).split([each * like.shape[1:].numel() for each in rows]))


@untraced
class Collectives:
    oxccl_group: Group

    def _run(self, tensor: Tensor, opts: Any, fill: Callable[[Batch], None], *, is_barrier: bool = False) -> Work:
        batch = self._filled(tensor, opts, fill)
        return self.oxccl_group.submit(batch, is_async=opts is None or opts.asyncOp, is_barrier=is_barrier)

    def _filled(self, tensor: Tensor, opts: Any, fill: Callable[[Batch], None]) -> Batch:
        """A batch for the device of `tensor`, in which `fill` has put calls."""
        batch = Batch(tensor.device)
        try:
            if getattr(opts, "config", None) is not None:
                raise ValueError("oxccl takes no config for a single call")
            fill(batch)
        except Exception:
            # PyTorch does not end coalescing after an error, and later calls would be held for ever.
            self.oxccl_group.held = None
            raise
        return batch

    def _member(self, rank: int) -> int:
        if not 0 <= rank < self.oxccl_group.size:
            raise ValueError(f"{rank} is not one of the group's {self.oxccl_group.size} ranks")
        return rank

    def _for_each_rank(self, tensors: Tensors, *, equal: bool = False) -> Tensors:
        if len(tensors) != self.oxccl_group.size:
            raise ValueError(f"the list has {len(tensors)} tensors, and the group {self.oxccl_group.size} ranks")
        if equal and len({it.numel() for it in tensors}) > 1:
            raise ValueError("the list's tensors must be equally long")
        return tensors

    def allreduce(self, tensors: Tensors, opts: Any = None) -> Work:
        return self.allreduce_coalesced([_only(tensors)], opts)

    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None) -> Work:
        def fill(batch: Batch) -> None:
            for tensor in tensors:
                buffer = batch.buffer([tensor], reads=True, writes=True)
                batch.call("all_reduce", buffer, buffer, op=_op(opts))

        return self._run(tensors[0], opts, fill)

    def broadcast(self, tensors: Tensors, opts: Any = None) -> Work:
        def fill(batch: Batch) -> None:
            root = self._member(opts.rootRank if opts else 0)
            buffer = batch.buffer(tensors, reads=root == self.oxccl_group.rank, writes=root != self.oxccl_group.rank)
            batch.results = list(tensors)
            batch.call("broadcast", buffer, buffer, root=root)

        return self._run(_only(tensors), opts, fill)

    def reduce(self, tensors: Tensors, opts: Any = None) -> Work:
        def fill(batch: Batch) -> None:
            root = self._member(opts.rootRank if opts else 0)
            buffer = batch.buffer(tensors, reads=True, writes=root == self.oxccl_group.rank)
            batch.results = list(tensors)
            batch.call("reduce", buffer, buffer, op=_op(opts), root=root)

        return self._run(_only(tensors), opts, fill)

    def allgather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = None) -> Work:
        def fill(batch: Batch) -> None:
            parts, source = self._for_each_rank(_only(outputs)), batch.source(*inputs)
            if len({part.numel() for part in parts}) == 1:
                batch.call("all_gather", source, batch.sink(*parts), (1, len(parts)))
                return
            for root, part in enumerate(parts):
                batch.call("broadcast", source if root == self.oxccl_group.rank else None, batch.sink(part), root=root)

        return self._run(_only(inputs), opts, fill)

    def reduce_scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any = None) -> Work:
        def fill(batch: Batch) -> None:
            parts, sink = self._for_each_rank(_only(inputs)), batch.sink(*outputs)
            if len({part.numel() for part in parts}) == 1:
                batch.call("reduce_scatter", batch.source(*parts), sink, (len(parts), 1), op=_op(opts))
                return
            for root, part in enumerate(parts):
                own = sink if root == self.oxccl_group.rank else None
                batch.call("reduce", batch.source(part), own, op=_op(opts), root=root)

        return self._run(_only(outputs), opts, fill)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self.all_gather_single_coalesced([output], [input], opts)

    def all_gather_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        def fill(batch: Batch) -> None:
            for output, input in zip(outputs, inputs, strict=True):
                batch.call("all_gather", batch.source(input), batch.sink(output), (1, self.oxccl_group.size))

        return self._run(inputs[0], opts, fill)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self.reduce_scatter_single_coalesced([output], [input], opts)

    def reduce_scatter_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        def fill(batch: Batch) -> None:
            shares = self.oxccl_group.size, 1
            for output, input in zip(outputs, inputs, strict=True):
                batch.call("reduce_scatter", batch.source(input), batch.sink(output), shares, op=_op(opts))

        return self._run(inputs[0], opts, fill)

    def gather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = None) -> Work:
        def fill(batch: Batch) -> None:
            root, sink = self._member(opts.rootRank if opts else 0), None
            if root == self.oxccl_group.rank:
                sink = batch.sink(*self._for_each_rank(_only(outputs), equal=True))
            batch.call("gather", batch.source(*inputs), sink, (1, self.oxccl_group.size), root=root)

        return self._run(_only(inputs), opts, fill)

    def gather_single(self, output: Tensor, input: Tensor, opts: Any) -> Work:
        def fill(batch: Batch) -> None:
            root = self._member(opts.rootRank)
            sink = batch.sink(output) if root == self.oxccl_group.rank else None
            batch.call("gather", batch.source(input), sink, (1, self.oxccl_group.size), root=root)

        return self._run(input, opts, fill)

    def scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any = None) -> Work:
        def fill(batch: Batch) -> None:
            root, source = self._member(opts.rootRank if opts else 0), None
            if root == self.oxccl_group.rank:
                source = batch.source(*self._for_each_rank(_only(inputs), equal=True))
            batch.call("scatter", source, batch.sink(*outputs), (self.oxccl_group.size, 1), root=root)

        return self._run(_only(outputs), opts, fill)

    def all_to_all_single(
        self, output: Tensor, input: Tensor, output_rows: Sequence[int], input_rows: Sequence[int], opts: Any = None
    ) -> Work:
        def fill(batch: Batch) -> None:
            source, sink, ranks = batch.source(input), batch.sink(output), self.oxccl_group.size
            if output_rows or input_rows:
                _exchange(batch, _pieces(source, input, input_rows, ranks), _pieces(sink, output, output_rows, ranks))
            else:
                batch.call("alltoall", source, sink, (ranks, ranks))

        return self._run(input, opts, fill)

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        def fill(batch: Batch) -> None:
            sources = [batch.source(it) for it in self._for_each_rank(inputs)]
            _exchange(batch, sources, [batch.sink(it) for it in self._for_each_rank(outputs)])

        return self._run(inputs[0], opts, fill)

    def _transfer(self, tensor: Tensor, peer: int, tag: int, *, sends: bool) -> Work:
        def fill(batch: Batch) -> None:
            # NCCL ignores tags, but a program for CPU tensors counts on Gloo's matching by them.
            if tag != 0 and tensor.device.type == "cpu":
                raise ValueError(f"oxccl pairs sends and receives by their order, so it cannot follow the tag {tag}")
            batch.transfer(batch.source(tensor) if sends else batch.sink(tensor), self._member(peer), sends=sends)

        return self.oxccl_group.submit_transfer(self._filled(tensor, None, fill))

    def send(self, tensors: Tensors, peer: int, tag: int = 0) -> Work:
        return self._transfer(_only(tensors), peer, tag, sends=True)

    def recv(self, tensors: Tensors, peer: int, tag: int = 0) -> Work:
        return self._transfer(_only(tensors), peer, tag, sends=False)

    def recv_anysource(self, tensors: Tensors, tag: int = 0) -> Work:
        raise NotImplementedError("with oxccl, as with NCCL, a receive must name its source")

    def barrier(self, opts: Any = None) -> Work:
        # PyTorch names the CPU whenever a backend can use it, but programs count on a barrier to wait for the GPU.
        device = self.oxccl_group.gpu() or getattr(opts, "device", None) or torch.device("cpu")
        token = torch.zeros(1, dtype=torch.uint8, device=device)
        return self._run(token, opts, lambda it: it.call("all_reduce", it.source(token), token), is_barrier=True)

    # The names of older releases.
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single


def _exchange(batch: Batch, sources: Tensors, sinks: Tensors) -> None:
    if len({it.dtype for it in itertools.chain(sources, sinks)}) > 1:
        raise ValueError("the tensors of an all-to-all must have one type")
    for peer, (source, sink) in enumerate(zip(sources, sinks, strict=True)):
        batch.transfer(source, peer, sends=True)
        batch.transfer(sink, peer, sends=False)
