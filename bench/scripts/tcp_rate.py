"""Prints the table of bench/README.md: how much of a rate-limited tcp link rings and trees use.

Usage, as root: unshare --net python3 bench/scripts/tcp_rate.py target/release/oxccl [MEBIBYTES [FOLDER]]

The namespace that it starts in becomes a switch. Each CPU rank gets a namespace of its own, whose
cable to the switch is limited to one rate in each direction. FOLDER keeps the schedules, the
reports, and a topology.toml with which predictions.py sets `oxccl simulate` beside them.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from xml.etree import ElementTree

NODE_COUNTS = [4, 8]
CASES = [("all_reduce", "ring"), ("all_reduce", "tree"), ("broadcast", "ring"), ("broadcast", "tree")]
MEGABITS = 200
# A burst passes in no time, as on no real cable. This one just holds the millisecond that TCP sends at once.
LIMIT = f"root tbf rate {MEGABITS}mbit burst 32kb latency 50ms"
PAYLOAD_OF_A_FRAME = 1448 / 1514
TOPOLOGY = f"""version = 1
node = {{ ranks = 1, gpus = 0 }}
network.rate = {MEGABITS / 8000 * PAYLOAD_OF_A_FRAME}
"""
SENDS = {"s", "rcs", "rrs", "rrcs"}
RECEIVES = {"r", "rcs", "rrs", "rrc", "rrcs"}


def run(command: str) -> None:
    subprocess.run(command.split(), check=True)


@contextmanager
def node(index: int) -> Iterator[str]:
    """Plugs a new node into the switch, and gives the command that runs another there."""
    with subprocess.Popen(["unshare", "--net", "cat"], stdin=subprocess.PIPE) as holder:
        while os.readlink(f"/proc/{holder.pid}/ns/net") == os.readlink("/proc/self/ns/net"):
            time.sleep(0.01)
        inside = f"nsenter --target {holder.pid} --net"
        run(f"ip link add port{index} up master switch type veth peer name wire netns {holder.pid}")
        run(f"tc qdisc add dev port{index} {LIMIT}")
        run(f"{inside} tc qdisc add dev wire {LIMIT}")
        run(f"{inside} ip address add 192.0.2.{index + 1}/24 dev wire")
        run(f"{inside} ip link set wire up")
        run(f"{inside} ip link set lo up")
        yield inside


def busiest_cable(schedule: Path) -> float:
    """The most that one rank sends or receives, in buffers."""
    algo = ElementTree.parse(schedule).getroot()
    chunks = (
        sum(int(step.attrib["cnt"]) for step in gpu.iter("step") if step.attrib["type"] in kinds)
        for gpu in algo.iter("gpu")
        for kinds in (SENDS, RECEIVES)
    )
    return max(chunks) / int(algo.attrib["nchunksperloop"])


def seconds(oxccl: str, nodes: list[str], collective: str, schedule: Path, size: int) -> float:
    """The slowest rank's time for one call, out of place: the median of several, since calls in a row overlap."""
    report = schedule.with_suffix(".json")
    rounds = max(3, (15 << 20) // size)
    options = f"--backend host --sizes {size} -w 1 -n 1 --rounds {rounds} -a 3".split()
    job = os.environ | {"WORLD_SIZE": str(len(nodes)), "LOCAL_RANK": "0", "NCCL_NET": "Socket"}
    job |= {"NCCL_COMM_ID": "192.0.2.1:29500", "OXCCL_TIMEOUT": "60"}
    ranks = [
        subprocess.Popen(
            [*inside.split(), oxccl, "bench", collective, *options, "--schedule", str(schedule), "-J", str(report)],
            env=job | {"RANK": str(rank), "NCCL_HOSTID": str(rank)},
            stdout=subprocess.DEVNULL,
        )
        for rank, inside in enumerate(nodes)
    ]
    if {rank.wait() for rank in ranks} != {0}:
        sys.exit(f"{collective} has failed")
    return float(json.loads(report.read_text())["results"][0]["out_of_place"]["time"]) / 1e6


def main(oxccl: str, mebibytes: str = "32", folder: str | None = None) -> None:
    if subprocess.check_output(["ip", "link", "show", "up"]):
        sys.exit("start it in a new network namespace: unshare --net python3 ...")
    run("ip link add switch up type bridge")
    print("| Nodes | Collective | Algorithm | Busiest cable, in buffers | Allowed | Measured | Share |")
    print("|---|---|---|---|---|---|---|")
    with ExitStack() as stack:
        kept = Path(folder or stack.enter_context(tempfile.TemporaryDirectory()))
        kept.mkdir(parents=True, exist_ok=True)
        (kept / "topology.toml").write_text(TOPOLOGY)
        size = int(mebibytes) << 20
        nodes = [stack.enter_context(node(index)) for index in range(max(NODE_COUNTS))]
        for count in NODE_COUNTS:
            for collective, algorithm in CASES:
                generate = [oxccl, "gen", algorithm, collective, "--ranks", str(count)]
                schedule = kept / f"{algorithm}-{collective}-{count}-{mebibytes}M.xml"
                schedule.write_bytes(subprocess.check_output(generate))
                buffers = busiest_cable(schedule)
                allowed = buffers * size * 8 / (MEGABITS * 1e6)
                measured = seconds(oxccl, nodes[:count], collective, schedule, size)
                figures = f"{buffers:g} | {allowed:.2f} s | {measured:.2f} s | {allowed / measured:.0%}"
                print(f"| {count} | {collective} | {algorithm} | {figures} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
