"""The types of the dictionaries that `simulate` and `numerics` give. Their keys are those of the command's JSON."""

from typing import TypedDict


class BusyWire(TypedDict):
    wire: str
    microseconds: float


class Prediction(TypedDict):
    algorithm: str
    protocol: str
    blocks: int
    microseconds: float
    busiest: BusyWire | None


class Forecast(TypedDict):
    bytes: int
    schedule: Prediction
    default: Prediction | None
    """What the library would choose without the schedule."""
    built_ins: list[Prediction]
    lower_bound: float | None
    """In microseconds."""


class Cut(TypedDict):
    vertices: list[int]
    side: str
    links: list[int]
    rate: float


class Optimum(TypedDict):
    algbw: float
    is_reachable: bool
    cut: Cut | None


class Link(TypedDict):
    ends: list[int]
    rate: float
    kind: str
    latency: float | None
    loads: list[float]
    """The bytes from each of its ends to the other, over the call's bytes."""


class LinkUse(TypedDict):
    algbw: float | None
    """The call's bytes over the busiest link's time, in GB/s."""
    single_route_algbw: float | None
    share: float | None
    """`algbw` over the optimum's."""
    optimum: Optimum | None
    busiest: str | None
    forwarded_pairs: int
    vertices: list[str]
    links: list[Link]


class Simulation(TypedDict):
    name: str
    collective: str
    ranks: int
    nodes: int
    topology: str
    assumptions: list[str]
    without_built_ins: str | None
    """Why the forecasts lack the built-ins and the default, if they do."""
    forecasts: list[Forecast]
    """One for each size."""
    graph: LinkUse


class OutputChunk(TypedDict):
    rank: int
    chunk: int


class Agreement(TypedDict):
    same_order: bool
    same_bits: bool
    example: list[OutputChunk] | None
    """Two outputs that differ."""


class Numerics(TypedDict):
    ranks: Agreement | None
    """Whether the ranks of an all-reduce get the same result."""
    chunks: Agreement | None
    """Whether an element's result is independent of its place and the call's size."""
    roundings: int
    additions: int
