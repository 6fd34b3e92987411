"""Prints the table of bench/README.md: what `oxccl synth` reaches on several graphs, and what it costs.

Usage: python3 bench/scripts/synth_speed.py target/release/oxccl
"""

import random
import re
import resource
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from itertools import combinations
from pathlib import Path

Pairs = list[tuple[int, int]]


def torus(width: int, height: int, first: int = 0) -> Pairs:
    count = width * height
    right = [(each, each - each % width + (each + 1) % width) for each in range(count)]
    down = [(each, (each + width) % count) for each in range(count)]
    return [(first + min(a, b), first + max(a, b)) for a, b in right + down]


def graph(gpus: int, switches: int, pairs: Pairs) -> str:
    rates = random.Random(1)
    links = [[a, b, rates.randint(5, 100)] for a, b in pairs]
    return f"version = 2\ngpus = {gpus}\nswitches = {switches}\nlinks = {links}\n"


def topologies(path: Path) -> Iterator[tuple[str, int, str]]:
    """Each one's title, GPUs and name. Those that are no presets are written to `path`."""
    yield "`dgx-1`", 8, "dgx-1"
    for width, height in [(4, 8), (16, 16)]:
        gpus, switches = width * height, width * height // 4
        yield "`nvswitch`", gpus, "nvswitch"
        yield "`torus`", gpus, "torus"
        uplinks = [(gpu, gpus + gpu // 4) for gpu in range(gpus)]
        for title, text in {
            "Torus, random rates": graph(gpus, 0, torus(width, height)),
            "Torus of switches, random rates": graph(gpus, switches, uplinks + torus(width // 2, height // 2, gpus)),
            "Full mesh, random rates": graph(gpus, 0, list(combinations(range(gpus), 2))),
        }.items():
            path.write_text(text)
            yield title, gpus, str(path)


def children_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def cells(oxccl: str, collective: str, topology: str, gpus: int) -> str:
    before = children_seconds()
    command = [oxccl, "synth", collective, "--topology", topology, "--ranks", str(gpus)]
    said = subprocess.run(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, check=False).stderr
    found = re.search(r"verified: (\d+) chunk.*?([\d.]+%) of ", said, re.DOTALL)
    if not found:
        sys.exit(said)
    return f"{found[1]} | {found[2]} | {children_seconds() - before:.2f}"


def main(oxccl: str, path: Path) -> None:
    print("| Graph | GPUs | All-gather: chunks | Share | Seconds | All-reduce: chunks | Share | Seconds |")
    print("|---|--:|--:|--:|--:|--:|--:|--:|")
    for title, gpus, topology in topologies(path):
        both = " | ".join(cells(oxccl, collective, topology, gpus) for collective in ["all_gather", "all_reduce"])
        print(f"| {title} | {gpus} | {both} |", flush=True)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as folder:
        main(sys.argv[1], Path(folder) / "graph.toml")
