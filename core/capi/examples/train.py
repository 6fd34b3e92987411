"""Trains a small transformer under DDP or FSDP, and prints its losses and its median step time.

    oxccl run -- torchrun --nproc-per-node 4 train.py [--fsdp]

Nothing here is particular to oxccl: without `oxccl run` it trains on NCCL. With fewer GPUs than ranks, ranks share.
"""

import argparse
import ctypes
import os
import statistics
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

VOCABULARY, CONTEXT, BATCH = 1024, 128, 16
WIDTH, HEADS, LAYERS = 512, 8, 6


class Transformer(nn.Module):  # type: ignore[misc, unused-ignore]
    """A causal language model of about 20 million parameters."""

    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.positions = nn.Embedding(CONTEXT, WIDTH)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, HEADS, 4 * WIDTH, dropout=0.0, batch_first=True, norm_first=True)
            for _ in range(LAYERS)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT, device=tokens.device)
        hidden = self.tokens(tokens) + self.positions(torch.arange(CONTEXT, device=tokens.device))
        for layer in self.layers:
            hidden = layer(hidden, src_mask=mask, is_causal=True)
        return self.head(hidden)


def sequences(generator: torch.Generator) -> torch.Tensor:
    """A batch of sequences that count upwards, each from its own start and by its own stride."""
    starts = torch.randint(VOCABULARY, (BATCH, 1), generator=generator)
    strides = torch.randint(1, 4, (BATCH, 1), generator=generator)
    return (starts + strides * torch.arange(CONTEXT + 1)) % VOCABULARY


def parallel_model(device: torch.device, fsdp: bool) -> nn.Module:
    torch.manual_seed(0)
    model = Transformer().to(device)
    if not fsdp:
        return nn.parallel.DistributedDataParallel(model)
    for part in [*model.layers, model]:
        fully_shard(part)
    return model


def train(device: torch.device, fsdp: bool, steps: int) -> None:
    model = parallel_model(device, fsdp)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4)
    generator = torch.Generator().manual_seed(dist.get_rank())
    losses, seconds = [], []
    for _ in range(steps):
        batch = sequences(generator).to(device)
        start = time.perf_counter()
        loss = nn.functional.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
        losses.append(loss.detach())
    means = torch.stack(losses)
    dist.all_reduce(means, dist.ReduceOp.AVG)
    if dist.get_rank() == 0:
        for step, mean in enumerate(means.tolist(), 1):
            print(f"step {step} loss {mean:.6f}")
        library = "oxccl" if hasattr(ctypes.CDLL(None), "ncclOxcclVersion") else "NCCL"
        setup = f"{'FSDP' if fsdp else 'DDP'} on {dist.get_world_size()} ranks with {library}"
        print(f"{setup}: median step {1000 * statistics.median(seconds):.2f} ms", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--fsdp", action="store_true", help="shard the model instead of replicating it")
    parser.add_argument("--steps", type=int, default=50)
    arguments = parser.parse_args()
    if arguments.steps < 1:
        parser.error("--steps must be at least 1")

    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    torch.cuda.set_device(device)
    dist.init_process_group("nccl", device_id=device)
    train(device, arguments.fsdp, arguments.steps)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
