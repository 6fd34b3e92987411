"""The tables for one process for each rank. They need Open MPI, and MPS to be running."""

from collections.abc import Callable
from dataclasses import replace
from statistics import geometric_mean

from runs import MIB, YARDSTICK, Runs, size_list
from sections import microseconds, ratio, size_name, speed_ups, table, what_ran

PROCESSES = 4
MPIRUN = ("mpirun", "-np", str(PROCESSES), "--allow-run-as-root", "--oversubscribe", "--bind-to", "none")
OWN_HOSTS = ("sh", "-c", 'NCCL_HOSTID=$OMPI_COMM_WORLD_RANK exec "$@"', "sh")
# Processes start a round some microseconds apart, which five replays spread over more calls.
LONGER = ["-n", "100", "-G", "35", "--rounds", "7", "--max-batch-bytes", "1600M", "--same-buffers"]
SLOW_LINK = ["-n", "4", "--rounds", "7"]


def p2p(runs: Runs) -> str:
    arguments = ["all_reduce", *size_list(YARDSTICK)]
    alone = replace(runs, method=LONGER)
    apart = replace(alone, launcher=MPIRUN)
    reports = [
        apart.compare("processes-plain", arguments),
        apart.bench("processes-allocator", [*arguments, "-R", "1"]),
        alone.bench("processes-one", [*arguments, "-g", str(PROCESSES)]),
    ]
    rows, gains, costs = [], [], []
    for plain, shared, together in zip(*(report["results"] for report in reports)):
        ours, theirs = (plain["out_of_place"][side]["time"] for side in ["oxccl", "nccl"])
        direct, least = (row["out_of_place"]["time"] for row in [shared, together])
        gains.append(theirs / ours)
        costs.append(direct / least)
        staged = [microseconds(ours), microseconds(theirs), ratio(gains[-1]), what_ran(plain)]
        rows.append([size_name(plain["size"]), *staged, microseconds(direct), microseconds(least), ratio(costs[-1])])
    gain, cost = (f"**{ratio(geometric_mean(each))}**" for each in [gains, costs])
    rows.append(["Geometric mean", "", "", gain, "", "", "", cost])
    header = ["Size", "oxccl", "NCCL", "Speed-up", "oxccl ran", "With its allocator", "In one process", "Over that"]
    return table(header, rows)


def host(runs: Runs) -> str:
    arguments = ["all_reduce", *size_list([MIB, 64 * MIB])]
    apart = replace(runs, launcher=MPIRUN, method=SLOW_LINK)
    report = apart.bench("processes-host", arguments, variables={"NCCL_P2P_DISABLE": "1"})
    copies = report["config"]["pinned_copy_rate"]
    rows = []
    for row in report["results"]:
        cell = row["out_of_place"]
        rate = cell["bus_bw"] * PROCESSES
        rates = [f"{rate:.1f} GB/s", f"{copies:.1f} GB/s", f"{rate / copies:.0%}"]
        rows.append([size_name(row["size"]), microseconds(cell["time"]), *rates, what_ran(row)])
    return table(["Size", "Time", "PCIe traffic each way", "Pinned copies", "Share", "oxccl ran"], rows)


def tcp(runs: Runs) -> str:
    sizes = [1024, 32 * 1024, MIB, 4 * MIB, 16 * MIB, 64 * MIB, 256 * MIB]
    apart = replace(runs, launcher=MPIRUN + OWN_HOSTS, method=SLOW_LINK)
    report = apart.compare("processes-tcp", ["all_reduce", *size_list(sizes)], {"NCCL_SOCKET_IFNAME": "lo"})
    return speed_ups("Links", sizes, {"`tcp`, on loopback": report})


SECTIONS: dict[str, Callable[[Runs], str]] = {"p2p": p2p, "host": host, "tcp": tcp}
