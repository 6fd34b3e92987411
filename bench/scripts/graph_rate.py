"""Prints the table of docs/synthesis.md: synthesized schedules against the built-ins, on real traffic.

Usage, as root: unshare --net python3 bench/scripts/graph_rate.py target/release/oxccl [MEBIBYTES]

Each CPU rank gets a network namespace, and each link of an irregular graph a cable of its own rate.
Between ranks with no cable, the namespaces on the way forward the packets.
"""

import json
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from itertools import permutations
from pathlib import Path

from namespaces import PAYLOAD_OF_A_FRAME, Namespace, address, limit, namespace, refuse_a_real_network, seconds

RANKS = 6
# Two ranks and Mbit/s. Neighbours by number are joined, so that a ring need not be forwarded.
LINKS = [(0, 1, 90), (1, 2, 40), (2, 3, 70), (3, 4, 30), (4, 5, 80), (0, 5, 50), (0, 3, 60), (1, 4, 35), (2, 5, 45)]
# With one rank on each node, `hierarchical` is one of these.
BUILT_INS = {
    "all_gather": ["ring", "allpairs"],
    "reduce_scatter": ["ring", "allpairs"],
    "all_reduce": ["ring", "tree", "allpairs"],
}


def topology() -> str:
    def link(a: int, b: int, megabits: int) -> str:
        return f'{{ ends = [{a}, {b}], rate = {megabits / 8000 * PAYLOAD_OF_A_FRAME}, kind = "tcp" }}'

    return f"version = 2\ngpus = {RANKS}\nlinks = [{', '.join(link(*each) for each in LINKS)}]\n"


def next_hops() -> dict[tuple[int, int], int]:
    """For each sender and receiver, the next rank on the route with the fewest links, and then the fastest."""
    best = {(a, b): (1, 1 / rate, b) for *ends, rate in LINKS for a, b in permutations(ends)}
    for via, a, b in permutations(range(RANKS), 3):
        if (a, via) in best and (via, b) in best:
            (links, time, first), (more_links, more_time, _) = best[a, via], best[via, b]
            route = (links + more_links, time + more_time, first)
            best[a, b] = min(best.get((a, b), route), route)
    return {pair: first for pair, (_, _, first) in best.items()}


def connect(nodes: list[Namespace]) -> None:
    for rank, node in enumerate(nodes):
        node.run("ip link add wire up type veth peer name unused")
        node.run("ip link set unused up")
        node.run(f"ip address add {address(rank)}/32 dev wire")
        node.run("sysctl --quiet net.ipv4.ip_forward=1")
    for a, b, megabits in LINKS:
        nodes[a].run(f"ip link add to{b} type veth peer name to{a} netns {nodes[b].pid}")
        for own, other in permutations((a, b)):
            nodes[own].run(f"ip link set to{other} up")
            nodes[own].run(limit(f"to{other}", megabits))
    for (sender, receiver), first in next_hops().items():
        nodes[sender].run(f"ip route add {address(receiver)} via {address(first)} dev to{first} onlink")


def predicted_seconds(oxccl: str, schedule: Path, graph: Path, size: int) -> float:
    """The busiest cable's time, with one route for each pair."""
    report = json.loads(subprocess.check_output([oxccl, "simulate", schedule, "--topology", graph, "--json"]))
    return size / float(report["schedules"][0]["graph"]["single_route_algbw"]) / 1e9


def main(oxccl: str, mebibytes: str = "16") -> None:
    refuse_a_real_network()
    print("| Collective | Schedule | Predicted | Measured | Over the synthesized, predicted | Measured |")
    print("|---|---|--:|--:|--:|--:|")
    with ExitStack() as stack:
        folder, size = Path(stack.enter_context(tempfile.TemporaryDirectory())), int(mebibytes) << 20
        graph = folder / "graph.toml"
        graph.write_text(topology())
        nodes = [stack.enter_context(namespace()) for _ in range(RANKS)]
        connect(nodes)
        for collective, built_ins in BUILT_INS.items():
            makers = {"synthesized": ["synth", collective, "--topology", str(graph)]}
            makers |= {name: ["gen", name, collective, "--ranks", str(RANKS)] for name in built_ins}
            times: list[tuple[float, float]] = []
            for name, arguments in makers.items():
                schedule = folder / f"{name}.xml"
                schedule.write_bytes(subprocess.check_output([oxccl, *arguments]))
                predicted = predicted_seconds(oxccl, schedule, graph, size)
                measured = seconds(oxccl, nodes, collective, schedule, size)
                times.append((predicted, measured))
                factors = f"{predicted / times[0][0]:.2f} | {measured / times[0][1]:.2f}"
                print(f"| {collective} | {name} | {predicted:.2f} s | {measured:.2f} s | {factors} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
