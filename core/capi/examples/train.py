"""Trains a small transformer under DDP or FSDP, and prints its losses and its median step time.

    oxccl run -- torchrun --nproc-per-node 4 train.py [--fsdp]

Nothing here is particular to oxccl: without `oxccl run` it trains on NCCL. With fewer GPUs than ranks, ranks share.
"""

import argparse
import ctypes
import itertools
import os
import statistics
import time
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

VOCABULARY, CONTEXT, HEADS = 1024, 128, 8


class Transformer(nn.Module):  # type: ignore[misc, unused-ignore]
    """A causal language model. By default it has about 20 million parameters."""

    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, width)
        self.positions = nn.Embedding(CONTEXT, width)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, HEADS, 4 * width, dropout=0.0, batch_first=True, norm_first=True)
            for _ in range(layers)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, VOCABULARY))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT, device=tokens.device)
        hidden = self.tokens(tokens) + self.positions(torch.arange(CONTEXT, device=tokens.device))
        for layer in self.layers:
            hidden = layer(hidden, src_mask=mask, is_causal=True)
        return self.head(hidden)


def sequences(count: int, generator: torch.Generator) -> torch.Tensor:
    """Sequences that count upwards, each from its own start and by its own stride."""
    starts = torch.randint(VOCABULARY, (count, 1), generator=generator)
    strides = torch.randint(1, 4, (count, 1), generator=generator)
    return (starts + strides * torch.arange(CONTEXT + 1)) % VOCABULARY


def parallel_model(options: argparse.Namespace, device: torch.device) -> nn.Module:
    torch.manual_seed(0)
    with device:
        model = Transformer(options.width, options.layers)
    if not options.fsdp:
        return nn.parallel.DistributedDataParallel(model)
    for part in [*model.layers, model]:
        fully_shard(part)
    return model


def train(model: nn.Module, batch_size: int, device: torch.device) -> Iterator[tuple[torch.Tensor, float]]:
    """Yields each step's loss on this rank, and its time in seconds."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    generator = torch.Generator().manual_seed(dist.get_rank())
    while True:
        batch = sequences(batch_size, generator).to(device)
        start = time.perf_counter()
        loss = nn.functional.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        torch.cuda.synchronize()
        yield loss.detach(), time.perf_counter() - start


def report(steps: list[tuple[torch.Tensor, float]], fsdp: bool) -> None:
    means = torch.stack([loss for loss, _ in steps])
    dist.all_reduce(means, dist.ReduceOp.AVG)
    losses = means.tolist()
    if dist.get_rank() == 0:
        for step, loss in enumerate(losses, 1):
            print(f"step {step} loss {loss:.6f}")
        library = "oxccl" if hasattr(ctypes.CDLL(None), "ncclOxcclVersion") else "NCCL"
        setup = f"{'FSDP' if fsdp else 'DDP'} on {dist.get_world_size()} ranks with {library}"
        median = statistics.median(seconds for _, seconds in steps)
        print(f"{setup}: median step {1000 * median:.2f} ms", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--fsdp", action="store_true", help="shard the model instead of replicating it")
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--width", type=int, default=512, help=f"a multiple of {HEADS}")
    parser.add_argument("--layers", type=int, default=6)
    parser.add_argument("--batch", type=int, default=16, help="sequences for each rank and step")
    options = parser.parse_args()
    if min(options.steps, options.width, options.layers, options.batch) < 1 or options.width % HEADS:
        parser.error(f"numbers must be at least 1, and the width a multiple of {HEADS}")

    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    torch.cuda.set_device(device)
    dist.init_process_group("nccl", device_id=device)
    steps = train(parallel_model(options, device), options.batch, device)
    report(list(itertools.islice(steps, options.steps)), options.fsdp)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
