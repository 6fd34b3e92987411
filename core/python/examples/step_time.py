"""Times one DDP training step on PyTorch's own backend and on oxccl, side by side in one job.

    torchrun --nproc-per-node 8 step_time.py

PyTorch's own is NCCL, or Gloo with `--device cpu`. Both start from the same weights, so their losses should agree.
"""

import argparse
import os
import statistics
import time

import torch
import torch.distributed as dist
from torch import nn

WARM_UP_STEPS = 5


def measure(group: dist.ProcessGroup | None, device: torch.device, options: argparse.Namespace) -> tuple[float, float]:
    """The median seconds of a step, and the last loss."""
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(options.width, options.width), nn.GELU()) for _ in range(options.layers)]
    model = nn.parallel.DistributedDataParallel(nn.Sequential(*blocks).to(device), process_group=group)
    optimizer = torch.optim.AdamW(model.parameters())
    torch.manual_seed(dist.get_rank())
    batch = torch.randn(options.batch, options.width, device=device)
    times = []
    for _ in range(WARM_UP_STEPS + options.steps):
        start = time.perf_counter()
        loss = nn.functional.mse_loss(model(batch), batch.abs())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        # Reading the loss waits for the GPU.
        last = loss.item()
        times.append(time.perf_counter() - start)
    return statistics.median(times[WARM_UP_STEPS:]), last


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--width", type=int, default=1024)
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--batch", type=int, default=64, help="rows for each rank and step")
    options = parser.parse_args()
    if min(options.steps, options.width, options.layers, options.batch) < 1:
        parser.error("numbers must be at least 1")
    if "LOCAL_RANK" not in os.environ:
        parser.error("start this with torchrun")

    device, theirs = torch.device("cpu"), "gloo"
    if options.device == "cuda":
        device, theirs = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count()), "nccl"
        torch.cuda.set_device(device)
    dist.init_process_group(theirs)
    for name, group in [(theirs, None), ("oxccl", dist.new_group(backend="oxccl"))]:
        seconds, loss = measure(group, device, options)
        if dist.get_rank() == 0:
            print(f"{name:<6} median step {1000 * seconds:8.2f} ms, loss {loss:.6f}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
