"""CPU ranks in network namespaces of their own, on cables of a limited rate."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

PAYLOAD_OF_A_FRAME = 1448 / 1514


def run(command: str) -> None:
    subprocess.run(command.split(), check=True)


def limit(device: str, megabits: float) -> str:
    """The command that limits what a device sends."""
    # A burst passes in no time, as on no real cable. This one just holds the millisecond that TCP sends at once.
    return f"tc qdisc add dev {device} root tbf rate {megabits}mbit burst 32kb latency 50ms"


def address(rank: int) -> str:
    return f"192.0.2.{rank + 1}"


def refuse_a_real_network() -> None:
    if subprocess.check_output(["ip", "link", "show", "up"]):
        sys.exit("start it in a new network namespace: unshare --net python3 ...")


@dataclass
class Namespace:
    pid: int

    def command(self) -> list[str]:
        """The command that runs another there."""
        return ["nsenter", "--target", str(self.pid), "--net"]

    def run(self, command: str) -> None:
        subprocess.run([*self.command(), *command.split()], check=True)


@contextmanager
def namespace() -> Iterator[Namespace]:
    with subprocess.Popen(["unshare", "--net", "cat"], stdin=subprocess.PIPE) as holder:
        while os.readlink(f"/proc/{holder.pid}/ns/net") == os.readlink("/proc/self/ns/net"):
            time.sleep(0.01)
        inside = Namespace(holder.pid)
        inside.run("ip link set lo up")
        yield inside


def seconds(oxccl: str, nodes: list[Namespace], collective: str, schedule: Path, size: int) -> float:
    """The slowest rank's time for one call, out of place: the median of several, since calls in a row overlap.

    Each rank has its address on a device named `wire`. The report is left beside the schedule.
    """
    report = schedule.with_suffix(".json")
    rounds = max(3, (15 << 20) // size)
    options = f"--backend host --sizes {size} -w 1 -n 1 --rounds {rounds} -a 3".split()
    job = os.environ | {"WORLD_SIZE": str(len(nodes)), "LOCAL_RANK": "0", "NCCL_NET": "Socket"}
    job |= {"NCCL_COMM_ID": f"{address(0)}:29500", "NCCL_SOCKET_IFNAME": "=wire", "OXCCL_TIMEOUT": "60"}
    ranks = [
        subprocess.Popen(
            [*node.command(), oxccl, "bench", collective, *options, "--schedule", str(schedule), "-J", str(report)],
            env=job | {"RANK": str(rank), "NCCL_HOSTID": str(rank)},
            stdout=subprocess.DEVNULL,
        )
        for rank, node in enumerate(nodes)
    ]
    if {rank.wait() for rank in ranks} != {0}:
        sys.exit(f"{collective} has failed")
    return float(json.loads(report.read_text())["results"][0]["out_of_place"]["time"]) / 1e6
