"""Sets `oxccl simulate` beside the times in reports of `oxccl bench -J` or `oxccl compare -J`."""

import argparse
import json
import statistics
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

Report = dict[str, Any]

SMALLEST = 1 << 20
AIM = 0.25


def predict(oxccl: Path, topology: str, config: Report, row: Report) -> float:
    """The predicted time of the schedule that served a row, under the settings that it had."""

    def run(*arguments: str) -> str:
        variables = {name: value for name, value in config["variables"].items() if name.startswith("NCCL_")}
        return subprocess.run([oxccl, *arguments], env=variables, capture_output=True, text=True, check=True).stdout

    with tempfile.NamedTemporaryFile("w", suffix=".xml") as generated:
        if not config["schedule"]:
            generated.write(run("gen", row["algorithm"], config["collective"], "--ranks", str(len(config["devices"]))))
            generated.flush()
        file = config["schedule"] or generated.name
        table = run("simulate", file, "--topology", topology, "--sizes", str(row["size"]))
    return float(next(line for line in table.splitlines() if not line.startswith("#")).split()[1])


def errors(oxccl: Path, topology: str, report: Report) -> Iterator[float]:
    """For each size from 1 MiB up, the prediction over the measurement, less one."""
    for row in report["results"]:
        if row["size"] >= SMALLEST:
            cell = row.get("out_of_place") or row["in_place"]
            yield predict(oxccl, topology, report["config"], row) / cell.get("oxccl", cell)["time"] - 1


def summary(name: str, errors: list[float]) -> str:
    near = sum(abs(error) <= AIM for error in errors)
    median = statistics.median(map(abs, errors))
    return f"| {name} | {near} of {len(errors)} | {median:.0%} | {min(errors):+.0%} | {max(errors):+.0%} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--oxccl", type=Path, default=Path("target/release/oxccl"))
    parser.add_argument("--topology", required=True)
    parser.add_argument("reports", type=Path, nargs="+")
    options = parser.parse_args()
    print(f"| Report | Within {AIM:.0%} | Median error | Lowest | Highest |\n|---|--:|--:|--:|--:|")
    everything: list[float] = []
    for path in options.reports:
        if found := list(errors(options.oxccl.resolve(), options.topology, json.loads(path.read_text()))):
            print(summary(path.stem, found))
            everything += found
    if everything:
        print(summary("All", everything))


if __name__ == "__main__":
    main()
