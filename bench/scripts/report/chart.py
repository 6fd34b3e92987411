"""The all-reduce chart."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from runs import GIB, KIB, MIB, RANK_COUNTS, Runs
from sections import size_name

LINES = [
    ("nccl", "NCCL", "#777777", "-"),
    ("nccl_best", "NCCL at its best", "#777777", "--"),
    ("oxccl", "oxccl", "#c8500a", "-"),
]


def draw(runs: Runs, path: Path) -> None:
    # Text stays text, and the same times give the same file.
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "oxccl", "font.family": "sans-serif"})
    figure = Figure(figsize=(10, 3.4), layout="constrained")
    ticks = [KIB, 32 * KIB, MIB, 32 * MIB, GIB]
    for axes, ranks in zip(figure.subplots(1, len(RANK_COUNTS), sharey=True), RANK_COUNTS):
        rows = runs.all_reduce(ranks)["results"]
        for side, label, colour, style in LINES:
            times = [row["out_of_place"][side]["time"] for row in rows]
            axes.loglog([row["size"] for row in rows], times, style, color=colour, marker=".", label=label)
        axes.set_title(f"{ranks} ranks")
        axes.set_xticks(ticks, [size_name(size) for size in ticks])
        axes.minorticks_off()
        axes.grid(alpha=0.3)
    figure.axes[0].set_ylabel("microseconds for each call")
    figure.axes[0].legend(frameon=False)
    gpu = runs.all_reduce(RANK_COUNTS[0])["config"]["devices"][0]["device_info"]
    figure.suptitle(f"All-reduce, float32 sum. The ranks share one {gpu}. Lower is better.")
    figure.savefig(path, metadata={"Date": None})
