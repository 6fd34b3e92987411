"""Prints the table of bench/README.md: how much of a rate-limited tcp link rings and trees use.

Usage, as root: unshare --net python3 bench/scripts/tcp_rate.py target/release/oxccl [MEBIBYTES [FOLDER]]

The namespace that it starts in becomes a switch. Each CPU rank gets a namespace of its own, whose
cable to the switch is limited to one rate in each direction. FOLDER keeps the schedules, the
reports, and a topology.toml with which predictions.py sets `oxccl simulate` beside them.
"""

import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from xml.etree import ElementTree

from namespaces import PAYLOAD_OF_A_FRAME, Namespace, address, limit, namespace, refuse_a_real_network, run, seconds

NODE_COUNTS = [4, 8]
CASES = [("all_reduce", "ring"), ("all_reduce", "tree"), ("broadcast", "ring"), ("broadcast", "tree")]
MEGABITS = 200
TOPOLOGY = f"""version = 1
node = {{ ranks = 1, gpus = 0 }}
network.rate = {MEGABITS / 8000 * PAYLOAD_OF_A_FRAME}
"""
SENDS = {"s", "rcs", "rrs", "rrcs"}
RECEIVES = {"r", "rcs", "rrs", "rrc", "rrcs"}


def plug_in(node: Namespace, rank: int) -> None:
    run(f"ip link add port{rank} up master switch type veth peer name wire netns {node.pid}")
    run(limit(f"port{rank}", MEGABITS))
    node.run(limit("wire", MEGABITS))
    node.run(f"ip address add {address(rank)}/24 dev wire")
    node.run("ip link set wire up")


def busiest_cable(schedule: Path) -> float:
    """The most that one rank sends or receives, in buffers."""
    algo = ElementTree.parse(schedule).getroot()
    chunks = (
        sum(int(step.attrib["cnt"]) for step in gpu.iter("step") if step.attrib["type"] in kinds)
        for gpu in algo.iter("gpu")
        for kinds in (SENDS, RECEIVES)
    )
    return max(chunks) / int(algo.attrib["nchunksperloop"])


def main(oxccl: str, mebibytes: str = "32", folder: str | None = None) -> None:
    refuse_a_real_network()
    run("ip link add switch up type bridge")
    print("| Nodes | Collective | Algorithm | Busiest cable, in buffers | Allowed | Measured | Share |")
    print("|---|---|---|---|---|---|---|")
    with ExitStack() as stack:
        kept = Path(folder or stack.enter_context(tempfile.TemporaryDirectory()))
        kept.mkdir(parents=True, exist_ok=True)
        (kept / "topology.toml").write_text(TOPOLOGY)
        size = int(mebibytes) << 20
        nodes = [stack.enter_context(namespace()) for _ in range(max(NODE_COUNTS))]
        for rank, node in enumerate(nodes):
            plug_in(node, rank)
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
