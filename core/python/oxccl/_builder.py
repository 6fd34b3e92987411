"""Builds a schedule from copies and sums of single chunks."""

from dataclasses import dataclass
from typing import Literal

from oxccl import _native
from oxccl._schedule import Schedule, check_numbers


@dataclass(frozen=True)
class Chunk:
    """One chunk on one rank."""

    buffer: Literal["input", "output", "scratch"]
    rank: int
    index: int

    @staticmethod
    def input(rank: int, index: int = 0) -> "Chunk":
        return Chunk("input", rank, index)

    @staticmethod
    def output(rank: int, index: int = 0) -> "Chunk":
        return Chunk("output", rank, index)

    @staticmethod
    def scratch(rank: int, index: int = 0) -> "Chunk":
        """Scratch is as large as it needs to be."""
        return Chunk("scratch", rank, index)


def _place(chunk: Chunk) -> tuple[str, int, int]:
    if not isinstance(chunk, Chunk):
        raise TypeError(f"expected a Chunk, not {chunk!r}")
    check_numbers(rank=chunk.rank, index=chunk.index)
    return chunk.buffer, chunk.rank, chunk.index


class Builder:
    """An algorithm as a sequence of rounds.

    A transfer reads its source when it is added and lands when its round ends, so the ranks of a round all send before
    any of them waits. Work within one rank takes effect at once. A call that makes no sense raises, and adds nothing.
    """

    def __init__(self, ranks: int) -> None:
        check_numbers(ranks=ranks)
        self._builder = _native.Builder(ranks)

    def copy(self, src: Chunk, dst: Chunk) -> None:
        """`dst = src`, within a rank or between two."""
        self._builder.copy(_place(src), _place(dst))

    def add(self, src: Chunk, local: Chunk, dst: Chunk) -> None:
        """`dst = local + src`, where `local` is on the rank of `dst` and `src` is anywhere."""
        self._builder.add(_place(src), _place(local), _place(dst))

    def end_round(self) -> None:
        """Lands the transfers added since the last round ended."""
        self._builder.end_round()

    def end_channel(self) -> None:
        """Ends the round, and puts what follows on new connections and blocks."""
        self._builder.end_channel()

    def build(self, name: str, collective: str, chunks: int = 1) -> Schedule:
        """Verifies what was added, with `chunks` in the larger buffer, or raises `Refusal`. The builder is kept."""
        check_numbers(chunks=chunks)
        return Schedule(self._builder.build(name, collective, chunks))
