"""Runs `oxccl bench` and `oxccl compare`, each measurement once."""

import json
import os
import subprocess
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Report = dict[str, Any]

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
YARDSTICK = [KIB, 32 * KIB, 256 * KIB, MIB, 4 * MIB, 16 * MIB, 128 * MIB, GIB]
RANK_COUNTS = [2, 4, 8]

# The median of 7 replays of a graph of 100 calls, or of fewer where that would pass 1600 MiB.
METHOD = ("-n", "100", "-G", "7", "--rounds", "7", "--max-batch-bytes", "1600M", "--same-buffers")


def size_list(sizes: Iterable[int]) -> list[str]:
    return ["--sizes", ",".join(map(str, sizes))]


@dataclass
class Runs:
    oxccl: Path
    nccl: Path | None
    results: Path
    method: Sequence[str] = METHOD
    launcher: Sequence[str] = ()

    def run(self, name: str, arguments: list[str], variables: Mapping[str, str] | None = None) -> Report:
        """The JSON report of one command. A wrong value or a failed run ends the program."""
        kept = self.results / f"{name}.json"
        if not kept.exists():
            print(f"measuring {name}", file=sys.stderr, flush=True)
            self.results.mkdir(parents=True, exist_ok=True)
            partial = kept.with_suffix(".partial.json")
            command = [*self.launcher, str(self.oxccl), *arguments, "--backend", "cuda", "-T", "20", "-J", str(partial)]
            environment = {**os.environ, **(variables or {})}
            done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
            if done.returncode != 0:
                raise SystemExit(f"{' '.join(command)} failed:\n{done.stdout}{done.stderr}")
            partial.rename(kept)
        report: Report = json.loads(kept.read_text())
        return report

    def bench(
        self, name: str, arguments: list[str], placement: str = "out", variables: Mapping[str, str] | None = None
    ) -> Report:
        return self.run(name, ["bench", *arguments, *self.method, "--placement", placement], variables)

    def compare(self, name: str, arguments: list[str], variables: Mapping[str, str] | None = None) -> Report:
        library = ["--nccl", str(self.nccl)] if self.nccl else []
        return self.run(name, ["compare", *arguments, *library, *self.method, "--placement", "out"], variables)

    def all_reduce(self, ranks: int) -> Report:
        """A plain comparison, in which each row also has NCCL's best time.

        `--best` needs other buffers, with which NCCL's default is slower at some sizes. So it gets a run of its own.
        """
        arguments = ["all_reduce", "-g", str(ranks), *size_list(YARDSTICK)]
        report = self.compare(f"all_reduce-{ranks}", arguments)
        variants = self.compare(f"all_reduce-{ranks}-best", [*arguments, "--best"])
        for row, other in zip(report["results"], variants["results"]):
            comparison, best_run = row["out_of_place"], other["out_of_place"]
            wins = best_run["nccl_best"]["time"] < comparison["nccl"]["time"]
            variant = "`ncclMemAlloc`" if best_run["best_variant"] == "default" else best_run["best_variant"]
            comparison["nccl_best"], comparison["best_variant"] = (
                (best_run["nccl_best"], variant) if wins else (comparison["nccl"], "default")
            )
            comparison["best_ratio"] = comparison["nccl_best"]["time"] / comparison["oxccl"]["time"]
        return report
