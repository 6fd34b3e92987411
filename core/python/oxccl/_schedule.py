"""Schedules: reading, checking, generating, writing and drawing them."""

import html
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from oxccl import _native

Verdict = Literal["ok", "malformed", "deadlock", "race", "wrong-result", "unreadable"]
FilePath = str | os.PathLike[str]
Size = int | str
"""Bytes, or a text such as "64M"."""


def bytes_of(size: Size) -> int:
    return _native.bytes_of(str(size))


def _framed(page: str) -> str:
    """A page for a notebook's cell. The sandbox keeps its styles and scripts apart from the notebook's."""
    style = "width: 100%; height: 720px; border: 0; resize: vertical"
    return f'<iframe title="Schedule" sandbox="allow-scripts" style="{style}" srcdoc="{html.escape(page)}"></iframe>'


class Refusal(ValueError):
    """A schedule is not accepted. As the value of a notebook's cell, it draws the faults."""

    def __init__(self, verdict: Verdict, findings: Iterable[str], _page: _native.Page | None = None) -> None:
        self.verdict = verdict
        self.findings = tuple(findings)
        self._page = _page
        super().__init__("\n  ".join([verdict, *self.findings]))

    def __reduce__(self) -> tuple[Any, ...]:
        return Refusal, (self.verdict, self.findings)

    def _repr_html_(self) -> str | None:
        return _framed(self._page.html(1 << 20)) if self._page else None


class Schedule:
    """One algorithm for one collective and rank count, which is proved right. It cannot be changed.

    `load`, `generate`, `synthesize` and `Builder` make one. Two are equal if their XML is.
    """

    def __init__(self, _verified: _native.Verified) -> None:
        if not isinstance(_verified, _native.Verified):
            raise TypeError("a Schedule comes from load, loads, generate, synthesize or a Builder")
        self._verified = _verified

    @property
    def name(self) -> str:
        return self._verified.name()

    @property
    def collective(self) -> str:
        """As nccl-tests names it, such as "all_reduce"."""
        return self._verified.collective()

    @property
    def ranks(self) -> int:
        return self._verified.ranks()

    @property
    def chunks(self) -> int:
        """Chunks in the larger of the input and the output."""
        return self._verified.chunks()

    @property
    def root(self) -> int | None:
        return self._verified.root()

    @property
    def in_place(self) -> bool:
        """Whether its steps are right when input and output overlap. oxccl runs it either way."""
        return self._verified.placements()[0]

    @property
    def out_of_place(self) -> bool:
        return self._verified.placements()[1]

    @property
    def sizes(self) -> tuple[int, int | None]:
        """The least and the most bytes of a call that it serves."""
        return self._verified.sizes()

    @property
    def notes(self) -> tuple[str, ...]:
        """Oddities that leave it right, but that its author may not have meant."""
        return tuple(self._verified.notes())

    def with_sizes(self, least: Size = 0, most: Size | None = None) -> "Schedule":
        """The same schedule, for calls of these sizes only. Both ends count."""
        low, high = bytes_of(least), None if most is None else bytes_of(most)
        if high is not None and high < max(low, 1):
            raise ValueError(f"no call has from {least} to {most} bytes")
        return Schedule(self._verified.with_sizes(low, high))

    def xml(self) -> str:
        """The text of an MSCCL XML file."""
        return self._verified.xml()

    def save(self, path: FilePath) -> None:
        """Writes `xml()` to a file."""
        Path(path).write_bytes(self.xml().encode())

    def html(self, size: Size = "1M") -> str:
        """The page of `oxccl show --html`, which counts bytes for a call of `size`."""
        return self._verified.html(bytes_of(size))

    def _repr_html_(self) -> str:
        return _framed(self.html())

    def __repr__(self) -> str:
        return f"<Schedule {self.name!r}: {self.collective}, {self.ranks} ranks, {self.chunks} chunks>"

    def __eq__(self, other: object) -> bool:
        return self.xml() == other.xml() if isinstance(other, Schedule) else NotImplemented

    def __hash__(self) -> int:
        return hash((self.collective, self.ranks, self.chunks))

    def __reduce__(self) -> tuple[Any, ...]:
        return loads, (self.xml(),)


def load(path: FilePath) -> Schedule:
    """Reads and verifies a schedule file, or raises `Refusal`."""
    return Schedule(_native.load(path))


def loads(text: str | bytes, name: str = "<text>") -> Schedule:
    """As `load`, for a file's content. Findings call it `name`."""
    return Schedule(_native.load_bytes(text.encode() if isinstance(text, str) else text, name))


@dataclass(frozen=True)
class Check:
    """What `oxccl check` says of a file. It is true if the verdict is "ok", and the findings are then notes."""

    verdict: Verdict
    findings: tuple[str, ...]

    def __bool__(self) -> bool:
        return self.verdict == "ok"


def check(path: FilePath) -> Check:
    """The verdict on a file, without an exception."""
    try:
        return Check("ok", load(path).notes)
    except Refusal as refusal:
        return Check(refusal.verdict, refusal.findings)


def generate(
    algorithm: str,
    collective: str,
    ranks: int,
    *,
    ranks_per_node: int | None = None,
    root: int | None = None,
    channels: int = 1,
) -> Schedule:
    """A built-in algorithm, such as "ring", as `oxccl gen` makes it."""
    check_numbers(ranks=ranks, ranks_per_node=ranks_per_node, root=root, channels=channels)
    return Schedule(_native.generate(algorithm, collective, ranks, ranks_per_node, root, channels))


def check_numbers(**numbers: int | None) -> None:
    """Names an argument that the compiled module has no room for."""
    for name, number in numbers.items():
        if number is not None and not 0 <= number < 1 << 32:
            raise ValueError(f"{name} cannot be {number}")
