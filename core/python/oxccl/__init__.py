"""GPU collectives from verified, compiled schedules.

This module makes and studies schedules, and needs neither a GPU nor PyTorch. `oxccl.torch` runs them.
"""

from pathlib import Path as _Path

from oxccl._analysis import Graph, Synthesis, numerics, simulate, synthesize
from oxccl._builder import Builder, Chunk
from oxccl._native import VERSION as _VERSION
from oxccl._schedule import Check, Refusal, Schedule, Verdict, check, generate, load, loads

__version__: str = _VERSION
__all__ = [
    "Builder",
    "Check",
    "Chunk",
    "Graph",
    "Refusal",
    "Schedule",
    "Synthesis",
    "Verdict",
    "check",
    "generate",
    "library",
    "load",
    "loads",
    "numerics",
    "simulate",
    "synthesize",
]


def library() -> _Path:
    """The `libnccl.so` that came with the package."""
    return _Path(__file__).with_name("libnccl.so")
