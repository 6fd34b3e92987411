"""The entry point by which PyTorch finds the backend. It may run while `torch` is still being imported."""

from typing import Any


def _create(group: Any, options: object) -> Any:
    from oxccl.torch._backend import create

    return create(group, options)


def register() -> None:
    """Makes "oxccl" a backend of `torch.distributed`."""
    import torch.distributed as dist

    if dist.is_available() and "oxccl" not in dist.Backend.backend_list:
        dist.Backend.register_backend("oxccl", _create, extended_api=True, devices=["cpu", "cuda"])
