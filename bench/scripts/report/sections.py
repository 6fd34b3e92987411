"""The tables for one process, each with the runs behind it."""

import csv
import tempfile
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import geometric_mean, median

from runs import GIB, KIB, MIB, RANK_COUNTS, YARDSTICK, Report, Runs, size_list

OTHERS = ["all_gather", "reduce_scatter", "alltoall", "broadcast", "reduce", "gather", "scatter", "sendrecv"]
OTHER_SIZES = [128, KIB, 8 * KIB, *YARDSTICK[1:]]


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] + ["--:"] * (len(header) - 1), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def size_name(size: int) -> str:
    unit, name = next(pair for pair in [(GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB"), (1, "B")] if size >= pair[0])
    return f"{size // unit} {name}"


def microseconds(time: float) -> str:
    return f"{time:.1f}" if time < 100 else f"{time:,.0f}"


def ratio(value: float) -> str:
    return f"{value:.2f}"


def what_ran(row: Report) -> str:
    return f"{row['algorithm']}, {row['protocol']}, {row['blocks']}"


def read_tsv(path: Path) -> list[dict[str, str]]:
    lines = [line for line in path.read_text().splitlines() if not line.startswith("#")]
    return list(csv.DictReader(lines, delimiter="\t"))


def hardware(runs: Runs) -> str:
    report = runs.all_reduce(8)
    gpu, day = report["config"]["devices"][0]["device_info"], report["start_time"].split()[0]
    return f"Measured on {day} on one {gpu}, against NCCL {report['nccl']['version']}."


def all_reduce(runs: Runs) -> str:
    header = ["Size", "oxccl", "NCCL", "Speed-up", "NCCL's best", "Speed-up", "Its variant", "oxccl ran"]
    tables = []
    for ranks in RANK_COUNTS:
        results = runs.all_reduce(ranks)["results"]
        rows = []
        for row in results:
            comparison = row["out_of_place"]
            ours, theirs, best = (comparison[side]["time"] for side in ["oxccl", "nccl", "nccl_best"])
            against_nccl = [microseconds(theirs), ratio(theirs / ours), microseconds(best), ratio(best / ours)]
            start = [size_name(row["size"]), microseconds(ours)]
            rows.append([*start, *against_nccl, comparison["best_variant"], what_ran(row)])
        means = [geometric_mean(row["out_of_place"][key] for row in results) for key in ["ratio", "best_ratio"]]
        rows.append(["Geometric mean", "", "", f"**{ratio(means[0])}**", "", f"**{ratio(means[1])}**", "", ""])
        tables.append(f"### {ranks} ranks\n\n{table(header, rows)}")
    return "\n\n".join(tables)


def speed_ups(title: str, sizes: list[int], reports: dict[str, Report]) -> str:
    """A row for each report: oxccl's time at each size, and NCCL's over it."""
    rows = []
    for name, report in reports.items():
        pairs = [row["out_of_place"] for row in report["results"]]
        cells = [f"{microseconds(pair['oxccl']['time'])} ({ratio(pair['ratio'])})" for pair in pairs]
        rows.append([name, *cells, f"**{ratio(geometric_mean(pair['ratio'] for pair in pairs))}**"])
    return table([title, *map(size_name, sizes), "Geometric mean"], rows)


def others(runs: Runs) -> str:
    reports = {name: runs.compare(f"{name}-8", [name, "-g", "8", *size_list(OTHER_SIZES)]) for name in OTHERS}
    return speed_ups("Collective", OTHER_SIZES, reports)


def all_reduce_with(runs: Runs, variable: str, value: str) -> dict[str, Report]:
    return {
        f"`{variable}={value}`, {ranks} ranks": runs.compare(
            f"{variable}-{value}-{ranks}", ["all_reduce", "-g", str(ranks), *size_list(YARDSTICK)], {variable: value}
        )
        for ranks in RANK_COUNTS
    }


def like_for_like(runs: Runs) -> str:
    settings = [("NCCL_ALGO", "Ring"), ("NCCL_ALGO", "Tree"), ("NCCL_MAX_CTAS", "16")]
    reports = {name: report for setting in settings for name, report in all_reduce_with(runs, *setting).items()}
    return speed_ups("Both libraries", YARDSTICK, reports)


def floor(runs: Runs) -> str:
    rows = []
    for name in ["all_reduce", "all_gather", "reduce_scatter", "alltoall"]:
        cells = []
        for ranks in RANK_COUNTS:
            arguments = ["bench", name, "-g", str(ranks), *size_list([GIB]), "--placement", "out"]
            row = runs.run(f"floor-{name}-{ranks}", [*arguments, "-n", "10", "-G", "7", "--rounds", "7"])["results"][0]
            time, least = row["out_of_place"]["time"], row["memory_floor"]
            cells.append(f"{microseconds(time)} / {microseconds(least)} ({least / time:.1%})")
        rows.append([name, *cells])
    return table(["Collective", *(f"{ranks} ranks" for ranks in RANK_COUNTS)], rows)


def relative_times(title: str, sizes: list[int], placement: str, reports: dict[str, Report]) -> str:
    """A row of times for each report, and for all but the first, the ratio to the first's."""
    times = {name: [row[placement]["time"] for row in report["results"]] for name, report in reports.items()}
    (first_name, first), *rest = times.items()
    rows = [[first_name, *map(microseconds, first)]]
    for name, own in rest:
        rows.append([name, *(f"{microseconds(time)} ({ratio(time / base)})" for time, base in zip(own, first))])
    return table([title, *map(size_name, sizes)], rows)


def types(runs: Runs) -> str:
    arguments = ["all_reduce", "-g", "8", *size_list(YARDSTICK), "-d"]
    reports = {name: runs.bench(f"type-{name}", [*arguments, name]) for name in ["float", "bfloat16", "half"]}
    return relative_times("Type", YARDSTICK, "out_of_place", reports)


def tuned(runs: Runs) -> str:
    sizes, rows = YARDSTICK[:-1], []
    for name in ["all_reduce", "all_gather", "broadcast", "reduce"]:
        arguments, folder = [name, "-g", "8", *size_list(sizes)], runs.results / f"tuned-{name}"
        method = ["-n", "20", "-G", "5", "--max-batch-bytes", "1600M", "--same-buffers"]
        runs.run(f"tune-{name}", ["tune", *arguments, *method, "--placement", "out", "--folder", str(folder)])
        default = runs.bench(f"untuned-{name}", arguments)
        followed = runs.bench(f"tuned-{name}", arguments, variables={"MSCCL_CONFIG": str(folder / "config.xml")})
        cells = []
        for before, after in zip(default["results"], followed["results"]):
            old, new = (row["out_of_place"]["time"] for row in [before, after])
            cell = f"{microseconds(new)} ({ratio(old / new)})"
            cells.append(f"**{cell}**" if after["algorithm"].endswith(".xml") else cell)
        rows.append([name, *cells])
    return table(["Collective", *map(size_name, sizes)], rows)


def same_path(runs: Runs, corpus: Path) -> str:
    arguments, file = ["all_reduce", "-g", "8", *size_list(YARDSTICK)], "baseline/allreduce_allpairs_8r_ll.xml"
    with_file = [*arguments, "--schedule", str(corpus / file)]
    reports = {
        "built-in `allpairs`": runs.bench("two-shot-built-in", arguments, "in", {"NCCL_ALGO": "AllPairs"}),
        f"`{Path(file).name}`": runs.bench("two-shot-file", with_file, "in"),
    }
    return relative_times("Schedule", YARDSTICK, "in_place", reports)


def bench_name(collective: str) -> str:
    return {"allreduce": "all_reduce", "allgather": "all_gather"}.get(collective, collective)


def interpreter(runs: Runs, corpus: Path, times: Path) -> str:
    index = {line["file"]: line for line in read_tsv(corpus / "index.tsv")}
    replayed = [line for line in read_tsv(times) if line["mode"] == "graph"]
    sizes = sorted({int(line["bytes"]) for line in replayed})
    rows, counted = [], []
    for file in dict.fromkeys(line["schedule"] for line in replayed):
        lines = [line for line in replayed if line["schedule"] == file]
        theirs = {int(line["bytes"]): float(line["microseconds"]) for line in lines}
        arguments = [bench_name(index[file]["collective"]), "--schedule", str(corpus / file), *size_list(theirs)]
        placement = lines[0]["placement"]
        report = runs.bench("file-" + file.replace("/", "-"), arguments, placement.split("-")[0])
        ours = {row["size"]: row[placement.replace("-", "_")]["time"] for row in report["results"]}
        cells = {size: f"{microseconds(time)} ({ratio(theirs[size] / time)})" for size, time in ours.items()}
        rows.append([f"`{file}`", index[file]["proto"], *(cells.get(size, "") for size in sizes)])
        counted += [theirs[size] / time for size, time in ours.items() if index[file]["proto"] != "LL" or size <= MIB]
    summary = f"Geometric mean: **{ratio(geometric_mean(counted))}**, counting LL files only up to 1 MiB."
    return table(["File", "Its protocol", *map(size_name, sizes)], rows) + "\n\n" + summary


def first_call(runs: Runs, corpus: Path) -> str:
    def cold_and_warm(line: dict[str, str]) -> list[tuple[float, str, float]]:
        file = line["file"]
        arguments = ["bench", bench_name(line["collective"]), "--schedule", str(corpus / file), "-n", "1"]
        arguments += size_list([8 * KIB, 16 * MIB])
        with tempfile.TemporaryDirectory() as cache:
            variables = {"OXCCL_CACHE_DIR": cache}
            names = [f"{state}-{file.replace('/', '-')}" for state in ["cold", "warm"]]
            reports = [runs.run(name, arguments, variables) for name in names]
        return [(report["first_call_seconds"], file, report["create_seconds"]) for report in reports]

    valid = [line for line in read_tsv(corpus / "index.tsv") if line["verdict"] == "ok"]
    with ThreadPoolExecutor(4) as pool:
        by_state = zip(*pool.map(cold_and_warm, valid))
    rows = []
    for state, results in zip(["Empty cache", "Warm cache"], by_state):
        first_calls, _, creations = zip(*results)
        seconds = [f"{time:.3f} s" for time in [median(first_calls), max(first_calls), median(creations)]]
        rows.append([state, *seconds[:2], f"`{max(results)[1]}`", seconds[2]])
    return table([f"{len(valid)} files", "Median first call", "Slowest", "Its file", "Median creation"], rows)


def costs(runs: Runs) -> str:
    ranks = 8
    arguments = ["bench", "all_reduce", "-g", str(ranks), *size_list([KIB]), "-n", "100", "-w", "100", "--rounds", "7"]
    enqueue = runs.run("enqueue", arguments)["results"][0]["out_of_place"]["cpu_time"] / ranks
    rows = [
        ["Host time for each rank and call, 1 KiB, without graphs", f"{enqueue:.1f} us"],
        ["GPU memory for each rank, after all sizes", f"{runs.all_reduce(ranks)['memory_bytes'] / MIB:.0f} MiB"],
    ]
    return table([f"All-reduce on {ranks} ranks", ""], rows)


# The sections that need no schedule files, by their names in the page.
PLAIN: dict[str, Callable[[Runs], str]] = {
    "hardware": hardware,
    "all-reduce": all_reduce,
    "others": others,
    "floor": floor,
    "like-for-like": like_for_like,
    "types": types,
    "tuned": tuned,
    "costs": costs,
}
