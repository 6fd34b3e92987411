"""Times oxccl and stock NCCL on the test wire, beside the wire's bound and `oxccl simulate`.

Each rank is a process, and each pretend node has a device for each of its ranks. GPU ranks share the first
GPU under MPS, which is started here unless CUDA_MPS_PIPE_DIRECTORY is set. Every call's result is checked.
"""

import argparse
import json
import math
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Row = dict[str, Any]

COLLECTIVES = ["all_reduce", "all_gather", "reduce_scatter", "broadcast", "alltoall", "sendrecv"]
METHOD = "--placement out --same-buffers -n 1000 --rounds 5 --max-batch-bytes 512M -a 3"
LARGE = 64 << 20


@dataclass
class Wire:
    options: argparse.Namespace
    folder: Path
    deadline: float

    @property
    def ranks(self) -> int:
        return int(self.options.nodes * self.options.ranks_per_node)

    def bound(self, collective: str, size: int) -> float:
        """The microseconds that the bytes which must leave or enter a node need on all its devices."""
        nodes, devices = self.options.nodes, self.options.ranks_per_node
        far = (nodes - 1) / nodes
        buffers = {"all_reduce": 2 * far, "broadcast": 1, "alltoall": devices * far, "sendrecv": 1}.get(collective, far)
        return float(buffers * size * 8 / (devices * self.options.rate))

    def variables(self, links: str) -> dict[str, str]:
        options = self.options
        device = f"rate={options.rate} latency={options.latency}"
        common = {"WORLD_SIZE": str(self.ranks), "NCCL_SOCKET_IFNAME": "lo", "NCCL_TESTS_DEVICE": "0"}
        common |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port() - 1)}
        common |= {"WIRE_DEVICES": ",".join([device] * options.ranks_per_node)}
        if links == "verbs":
            path = ":".join(filter(None, [str(options.wire), os.environ.get("LD_LIBRARY_PATH")]))
            return common | {"NCCL_NET": "IB", "NCCL_NET_PLUGIN": "none", "LD_LIBRARY_PATH": path}
        # NCCL deals devices out by GPU, so ranks that share one might all send through the same device.
        common["NCCL_NETDEVS_POLICY"] = os.environ.get("NCCL_NETDEVS_POLICY", "ALL")
        return common | {"NCCL_NET": "Wire", "NCCL_NET_PLUGIN": str(options.wire / "libnccl-net-wire.so")}

    def binding(self, rank: int) -> list[str]:
        """Gives a rank cores of its own, as launchers do. On a full machine, Linux otherwise leaves two
        ranks' threads on one core for milliseconds, in either library."""
        cores = sorted(os.sched_getaffinity(0))
        each = len(cores) // self.ranks
        own = cores[rank * each : (rank + 1) * each] if each >= 2 else cores
        return ["taskset", "--cpu-list", ",".join(map(str, own))]

    def tuned_nccl(self, collective: str) -> dict[int, float]:
        """NCCL's times with settings that suit the wire, where its defaults do not. On a shared GPU it gives
        each peer two channels, and by default all peers of a node the same two, and so two devices."""
        if collective != "alltoall" or not self.options.nccl:
            return {}
        settings = {"NCCL_P2P_SCHEDULE_GROUP_SIZE": "1", "NCCL_NCHANNELS_PER_NET_PEER": "2"}
        settings["NCCL_MAX_P2P_NCHANNELS"] = str(self.options.ranks_per_node)
        return {
            row["size"]: row["out_of_place"]["nccl"]["time"] for row in self.measure(collective, "plugin", settings)
        }

    def measure(self, collective: str, links: str, settings: dict[str, str]) -> list[Row]:
        """The rows of one job's report. Stock NCCL takes part on the plugin."""
        options, report = self.options, self.folder / f"{collective}-{links}{'-tuned' if settings else ''}.json"
        verb = ["compare", "--nccl", options.nccl] if options.nccl and links == "plugin" else ["bench"]
        command = [options.oxccl, *verb, collective, *METHOD.split(), "--sizes", options.sizes]
        command += ["--backend", options.backend, "-J", report]
        with ExitStack() as stack:
            file = stack.enter_context(open(os.memfd_create("wire")))
            log = stack.enter_context(report.with_suffix(".log").open("w+"))
            job = os.environ | self.variables(links) | settings | {"WIRE_FILE": f"/proc/self/fd/{file.fileno()}"}
            processes = []
            for rank in range(self.ranks):
                node = str(rank // options.ranks_per_node)
                own = job | {"RANK": str(rank), "LOCAL_RANK": str(rank), "NCCL_HOSTID": node, "WIRE_NODE": node}
                bound = [*self.binding(rank), *command]
                process = subprocess.Popen(bound, env=own, pass_fds=[file.fileno()], stdout=log, stderr=log)
                processes.append(stack.enter_context(process))
                stack.callback(process.kill)
            try:
                failure = "has failed" if any(it.wait(self.deadline - time.monotonic()) for it in processes) else None
            except subprocess.TimeoutExpired:
                failure = f"has not ended within --seconds {options.seconds}"
            if failure:
                log.seek(0)
                sys.exit(f"{log.read()}{collective} over {links} links {failure}")
        rows: list[Row] = json.loads(report.read_text())["results"]
        return rows

    def predict(self, collective: str, links: str, row: Row) -> float:
        """What `simulate` says of the built-in, protocol and blocks that served a row. Left to choose,
        it takes each pretend node for one with a whole GPU, and so with more blocks than ranks have here."""
        options, topology = self.options, self.folder / f"{links}.toml"
        node = f"ranks = {options.ranks_per_node}, gpus = {int(options.backend == 'cuda')}"
        network = f"devices = {options.ranks_per_node}, rate = {options.rate / 8000}, latency = {options.latency}"
        network += ", gpudirect = false"
        topology.write_text(f'version = 1\nnode = {{ {node} }}\nnetwork = {{ links = "{links}", {network} }}\n')
        schedule = self.folder / f"{collective}-{row['algorithm']}.xml"
        shape = ["--ranks", str(self.ranks), "--ranks-per-node", str(options.ranks_per_node)]
        schedule.write_bytes(subprocess.check_output([options.oxccl, "gen", row["algorithm"], collective, *shape]))
        command = [options.oxccl, "simulate", schedule, "--topology", topology, "--sizes", str(row["size"])]
        served = {"NCCL_PROTO": row["protocol"]} | dict.fromkeys(["NCCL_MIN_CTAS", "NCCL_MAX_CTAS"], str(row["blocks"]))
        table = subprocess.check_output(command, env=os.environ | served, text=True).splitlines()
        return float(next(line for line in table if not line.startswith("#")).split()[1])


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


@contextmanager
def mps() -> Iterator[None]:
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(CUDA_MPS_PIPE_DIRECTORY=folder, CUDA_MPS_LOG_DIRECTORY=folder)
        subprocess.run(["nvidia-cuda-mps-control", "-d"], check=True)
        try:
            yield
        finally:
            subprocess.run(["nvidia-cuda-mps-control"], input=b"quit\n", timeout=20, check=False)


def print_table(wire: Wire) -> None:
    print("| Collective | Bytes | Links | Ran | Time, µs | Of the bound | NCCL, µs | Speed-up | `simulate`'s error |")
    print("|---|--:|---|---|--:|--:|--:|--:|--:|")
    shares, speed_ups, errors = [], [], []
    for collective in wire.options.collectives:
        nccl = wire.tuned_nccl(collective)
        for links in ["plugin", "verbs"]:
            for row in wire.measure(collective, links, {}):
                size, cell = row["size"], row["out_of_place"]
                if "nccl" in cell:
                    nccl[size] = min(cell["nccl"]["time"], nccl.get(size, math.inf))
                ours = cell.get("oxccl", cell)["time"]
                share = wire.bound(collective, size) / ours
                error = ""
                # Sends have no schedule to simulate.
                if collective != "sendrecv":
                    errors.append(wire.predict(collective, links, row) / ours - 1)
                    error = f"{errors[-1]:+.0%}"
                versus = f"{nccl[size]:.0f} | {nccl[size] / ours:.2f}" if nccl else " | "
                ran = f"{row['algorithm']}, {row['protocol']}, {row['blocks']}"
                figures = f"{ours:.0f} | {share:.0%} | {versus} | {error}"
                print(f"| {collective} | {size} | {links} | {ran} | {figures} |", flush=True)
                shares += [share] if size >= LARGE else []
                speed_ups += [nccl[size] / ours] if nccl else []
    print(f"\n`simulate` is within 25% in {sum(abs(error) <= 0.25 for error in errors)} of {len(errors)} rows.")
    if shares:
        print(f"From {LARGE >> 20} MiB up, the lowest share of the bound is {min(shares):.0%}.")
    if speed_ups:
        print(f"The lowest speed-up over NCCL is {min(speed_ups):.2f}.")


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("it must be at least 1")
    return int(text)


def main() -> None:
    def existing(text: str) -> Path:
        if not Path(text).exists():
            raise argparse.ArgumentTypeError(f"{text} does not exist")
        return Path(text).resolve()

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--oxccl", type=existing, default="target/release/oxccl", help="the command")
    parser.add_argument("--wire", type=existing, default="target/wire", help="what tests/wire/build has made")
    parser.add_argument("--nccl", type=existing, help="stock NCCL 2.30 or later, or its folder")
    parser.add_argument("--backend", choices=["cuda", "host"], default="cuda", help="where the ranks run")
    parser.add_argument("--nodes", type=positive, default=2, help="pretend nodes")
    parser.add_argument("--ranks-per-node", type=positive, default=4, help="ranks, and devices, of each")
    parser.add_argument("--rate", type=positive, default=10_000, help="Mb/s of a device, each way")
    parser.add_argument("--latency", type=positive, default=5, help="microseconds from device to device")
    parser.add_argument("--sizes", default="1K,32K,1M,8M,64M,256M", help="as for oxccl bench")
    parser.add_argument("--collectives", nargs="+", choices=COLLECTIVES, default=COLLECTIVES, help="what to time")
    parser.add_argument("--seconds", type=positive, default=180, help="the run is given up after this long")
    parser.add_argument("--results", type=Path, help="a folder that keeps the reports and logs")
    options = parser.parse_args()
    if options.nodes < 2:
        parser.error("the wire needs at least 2 nodes")
    start = time.monotonic()
    with ExitStack() as stack:
        folder = options.results or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        folder.mkdir(parents=True, exist_ok=True)
        if options.backend == "cuda" and "CUDA_MPS_PIPE_DIRECTORY" not in os.environ:
            stack.enter_context(mps())
        print_table(Wire(options, folder, start + options.seconds))
    print(f"It took {time.monotonic() - start:.0f} s.")


if __name__ == "__main__":
    main()
