"""The tables and the chart for PyTorch, with a process for each rank. Ranks that share a GPU need MPS to be running."""

import json
import os
import socket
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from statistics import geometric_mean

from runs import MIB, Report, Runs
from sections import microseconds, ratio, size_name, table

RANK_COUNTS = [4, 8]
SECONDS = 120
# The variables of each way to run oxccl.
VARIANTS = {
    "default": {},
    "expandable": {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"},
    "staged": {"NCCL_LOCAL_REGISTER": "0", "NCCL_GRAPH_REGISTER": "0"},
}


def run(runs: Runs, ranks: int, variant: str) -> Report:
    """The report of one of the variants, or of `nccl`."""
    kept = runs.results / f"pytorch-{variant}-{ranks}.json"
    if not kept.exists():
        print(f"measuring {kept.stem}", file=sys.stderr, flush=True)
        runs.results.mkdir(parents=True, exist_ok=True)
        with socket.socket() as free:
            free.bind(("127.0.0.1", 0))
            job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1]), "WORLD_SIZE": str(ranks)}
        command = [sys.executable, str(Path(__file__).with_name("torch_rank.py")), str(kept)]
        if variant != "nccl":
            command, variables = [str(runs.oxccl), "run", "--", *command], VARIANTS[variant]
        elif runs.nccl:
            # NCCL hangs unless all ranks' blocks fit on the GPU.
            shared = {"NCCL_MULTI_RANK_GPU_ENABLE": "1", "NCCL_MAX_CTAS": str(128 // ranks)}
            variables = {"LD_PRELOAD": str(runs.nccl), **shared}
        else:
            raise SystemExit("the PyTorch sections need --nccl, of release 2.30 or later")
        environment = {**os.environ, **job, **variables, "OMP_NUM_THREADS": "1"}
        processes = [subprocess.Popen(command, env={**environment, "RANK": str(rank)}) for rank in range(ranks)]
        try:
            if any(process.wait(SECONDS) != 0 for process in processes):
                raise SystemExit(f"a rank of {kept.stem} has failed")
        except subprocess.TimeoutExpired:
            raise SystemExit(f"{kept.stem} has not ended in {SECONDS} s; ranks that share a GPU need MPS") from None
        finally:
            for process in processes:
                process.kill()
    report: Report = json.loads(kept.read_text())
    return report


def hardware(runs: Runs) -> str:
    report = run(runs, RANK_COUNTS[0], "nccl")
    gpus = f"{report['gpus']} {report['gpu']}"
    return f"Measured on {gpus} with PyTorch {report['torch']}, against NCCL {report['version']}."


def speeds(runs: Runs) -> str:
    tables = [hardware(runs)]
    for ranks in RANK_COUNTS:
        rows, gains = [], []
        for theirs, *ours in zip(*(run(runs, ranks, variant)["cells"] for variant in ["nccl", *VARIANTS])):
            gains.append([theirs["time"] / cell["time"] for cell in ours])
            cells = [f"{microseconds(cell['time'])} ({ratio(gain)})" for cell, gain in zip(ours, gains[-1])]
            rows.append([theirs["case"], size_name(theirs["size"]), microseconds(theirs["time"]), *cells])
        rows.append(["Geometric mean", "", "", *(f"**{ratio(geometric_mean(column))}**" for column in zip(*gains))])
        tables.append(table([f"{ranks} ranks", "Size", "NCCL", "oxccl", "Expandable segments", "Staged"], rows))
    return "\n\n".join(tables)


def overlap(runs: Runs) -> str:
    rows = []
    for ranks in RANK_COUNTS:
        for ours, theirs in zip(*(run(runs, ranks, variant)["products"] for variant in ["default", "nccl"])):
            times = [ours["alone"], ours["overlapped"], theirs["overlapped"]]
            rows.append([f"{ours['repeats']} of width {ours['width']}", ranks, *map(microseconds, times)])
    return table(["Products", "Ranks", "Alone", "Beside oxccl", "Beside NCCL"], rows)


def resources(runs: Runs) -> str:
    rows = []
    for ranks in RANK_COUNTS:
        sizes = [f"{run(runs, ranks, variant)['memory'] / MIB:.0f} MiB" for variant in ["default", "nccl"]]
        rows.append([f"GPU memory of a communicator, for each of {ranks} ranks", *sizes])
    return table(["", "oxccl", "NCCL"], rows)


def chart(runs: Runs) -> bytes:
    """The all-reduce rows as SVG. With kept reports, `oxccl` draws it without a GPU."""

    def line(ranks: int, variant: str) -> list[Report]:
        cells = [cell for cell in run(runs, ranks, variant)["cells"] if cell["case"] == "all-reduce"]
        times = [(cell["size"], cell["time"]) for cell in cells]
        return [
            {"bytes": size, "value": time, "spread": [time, time], "tip": microseconds(time)} for size, time in times
        ]

    gpu = run(runs, RANK_COUNTS[0], "nccl")["gpu"]
    picture = {
        "title": f"All-reduce under PyTorch, in microseconds. A process for each rank, on one {gpu}. Lower is better.",
        "labels": ["oxccl", "NCCL"],
        "panels": [(f"{ranks} ranks", [line(ranks, "default"), line(ranks, "nccl")]) for ranks in RANK_COUNTS],
    }
    return subprocess.check_output([runs.oxccl, "chart"], input=json.dumps(picture).encode())


SECTIONS: dict[str, Callable[[Runs], str]] = {"pytorch": speeds, "overlap": overlap, "resources": resources}
