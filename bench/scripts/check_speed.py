"""Prints the table of algorithms/README.md: the CPU time and peak memory of `oxccl check`.

Usage: python3 bench/scripts/check_speed.py target/release/oxccl
"""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

RANK_COUNTS = [8, 64, 512, 1620]
# A schedule is checked this often, and the fastest run counts. One of over two million steps is checked once.
RUNS = 3


def step(kind: str, chunk: int, wait: tuple[int, int] = (-1, -1)) -> str:
    return (
        f'<step type="{kind}" srcbuf="i" srcoff="{chunk}" dstbuf="i" dstoff="{chunk}" cnt="1" '
        f'depid="{wait[0]}" deps="{wait[1]}" hasdep="{int(kind == "rrc")}"/>\n'
    )


def split_ring(ranks: int) -> Iterator[str]:
    """An in-place ring with a block for each phase, so only a trip over all ranks orders each overwrite."""
    yield f'<algo coll="allreduce" proto="Simple" nchunksperloop="{ranks}" inplace="1">\n'
    for rank in range(ranks):
        peers = f'send="{(rank + 1) % ranks}" recv="{(rank - 1) % ranks}"'
        chunks = [(rank - hop) % ranks for hop in range(ranks)]
        yield f'<gpu id="{rank}"><tb id="0" {peers} chan="0">\n' + step("s", rank)
        yield from (step("rrs", chunk) for chunk in chunks[1:-1])
        yield step("rrc", chunks[-1]) + f'</tb><tb id="1" {peers} chan="1">\n' + step("s", chunks[-1], (0, ranks - 1))
        yield from (step("rcs", chunk) for chunk in chunks[:-2])
        yield step("r", chunks[-2]) + "</tb></gpu>\n"
    yield "</algo>\n"


def check(oxccl: str, path: Path) -> tuple[float, int]:
    """User and system seconds, and peak resident KiB, of one run whose verdict is `ok`."""
    process = subprocess.Popen([oxccl, "check", path], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status != 0:
        sys.exit(f"oxccl check ended with wait status {status}")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss


def report(oxccl: str, name: str, ranks: int, path: Path) -> None:
    with path.open("rb") as lines:
        steps = sum(line.count(b"<step ") for line in lines)
    seconds, peak = min(check(oxccl, path) for _ in range(RUNS if steps <= 2_000_000 else 1))
    size = path.stat().st_size / 2**20
    print(f"| {name} | {ranks:,} | {steps:,} | {size:,.1f} | {seconds:.3f} | {peak >> 10:,} |", flush=True)


def main(oxccl: str, path: Path) -> None:
    print("| Schedule | Ranks | Steps | File, MiB | CPU seconds | Peak MiB |\n|---|--:|--:|--:|--:|--:|")
    for algorithm, channels in [("ring", 2), ("allpairs", 1)]:
        for ranks in RANK_COUNTS:
            with path.open("w") as file:
                command = [oxccl, "gen", algorithm, "all_reduce", f"--ranks={ranks}", f"--channels={channels}"]
                subprocess.run(command, stdout=file, check=True)
            report(oxccl, f"`{algorithm}`", ranks, path)
    for ranks in [708, 2237]:
        with path.open("w") as file:
            file.writelines(split_ring(ranks))
        report(oxccl, "Split ring", ranks, path)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as folder:
        main(sys.argv[1], Path(folder) / "schedule.xml")
