"""Synthesis, simulation and numerics."""

import json
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import cast

from oxccl import _native
from oxccl._schedule import FilePath, Schedule, Size, bytes_of, check_numbers
from oxccl.reports import Numerics, Simulation


@dataclass(frozen=True)
class Graph:
    """A topology as its links, each `(vertex, vertex, GB/s in each direction)`. Switches come after the GPUs."""

    gpus: int
    links: Sequence[tuple[int, int, float]]
    switches: int = 0

    def toml(self) -> str:
        """The text of a topology file."""
        whole = operator.index
        links = "".join(f"    [{whole(a)}, {whole(b)}, {float(rate)!r}],\n" for a, b, rate in self.links)
        return f"version = 2\ngpus = {whole(self.gpus)}\nswitches = {whole(self.switches)}\nlinks = [\n{links}]\n"


def _topology(topology: FilePath | Graph, ranks_per_node: int | None) -> tuple[FilePath, str | None, int | None]:
    check_numbers(ranks_per_node=ranks_per_node)
    if isinstance(topology, Graph):
        return "<graph>", topology.toml(), ranks_per_node
    return topology, None, ranks_per_node


def _verified(schedule: Schedule) -> _native.Verified:
    if not isinstance(schedule, Schedule):
        raise TypeError(f"expected a Schedule, not {type(schedule).__name__}")
    return schedule._verified


@dataclass(frozen=True)
class Synthesis:
    """A synthesized schedule, and how good it is."""

    schedule: Schedule
    chunks: int
    """The chunks of each rank's share."""
    hops: int
    """The longest chain of transfers."""
    algbw: float
    """The larger buffer's length over the busiest link's time, in GB/s."""
    optimum: float | None
    """The `algbw` that no schedule exceeds."""
    assumptions: tuple[str, ...]
    """What the topology did not say, and was taken for it."""


def synthesize(
    collective: str,
    topology: FilePath | Graph,
    *,
    ranks: int | None = None,
    ranks_per_node: int | None = None,
    max_chunks: int | None = None,
) -> Synthesis:
    """The all_gather, reduce_scatter or all_reduce with the best bandwidth on a preset, a file or a graph."""
    check_numbers(ranks=ranks, max_chunks=max_chunks)
    if max_chunks == 0:
        raise ValueError("max_chunks cannot be 0")
    made = _native.synthesize(collective, _topology(topology, ranks_per_node), ranks, max_chunks)
    verified, chunks, hops, algbw, optimum, assumptions = made
    return Synthesis(Schedule(verified), chunks, hops, algbw, optimum, tuple(assumptions))


def simulate(
    schedule: Schedule,
    topology: FilePath | Graph = "nvswitch",
    *,
    sizes: Iterable[Size] = ("1K", "8K", "64K", "512K", "4M", "32M", "256M", "1G"),
    ranks_per_node: int | None = None,
) -> Simulation:
    """Predicts the schedule's times, beside the built-ins' and the lower bound, as `oxccl simulate` does."""
    if isinstance(sizes, str | bytes):
        raise TypeError("sizes must be a list, even of one")
    text = _native.simulate(_verified(schedule), _topology(topology, ranks_per_node), [bytes_of(it) for it in sizes])
    return cast(Simulation, json.loads(text))


def numerics(schedule: Schedule, *, literal: bool = False) -> Numerics | None:
    """How the schedule's sums round, if it has any. `literal` is as `OXCCL_LITERAL=1`."""
    return cast(Numerics | None, json.loads(_native.numerics(_verified(schedule), literal)))
