"""The tables for `host` and `tcp` links between processes. They need Open MPI, and MPS to be running."""

from collections.abc import Callable
from dataclasses import replace

from runs import MIB, Runs, size_list
from sections import microseconds, size_name, speed_ups, table, what_ran

PROCESSES = 4
MPIRUN = ("mpirun", "-np", str(PROCESSES), "--allow-run-as-root", "--oversubscribe", "--bind-to", "none")
OWN_HOSTS = ("sh", "-c", 'NCCL_HOSTID=$OMPI_COMM_WORLD_RANK exec "$@"', "sh")
SLOW_LINK = ["-n", "4", "--rounds", "7"]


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


SECTIONS: dict[str, Callable[[Runs], str]] = {"host": host, "tcp": tcp}
