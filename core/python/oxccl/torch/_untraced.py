"""Keeps `torch.compile` out of the backend. After a graph break it would compile any Python that PyTorch calls."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch

Class = TypeVar("Class", bound=type)


def _wrapped(method: Callable[..., Any]) -> Callable[..., Any]:
    disabled = torch._disable_dynamo(method)

    @functools.wraps(method)
    def call(*args: Any, **kwargs: Any) -> Any:
        # Its first call would spend seconds on importing the compiler.
        return (disabled if "torch._dynamo" in sys.modules else method)(*args, **kwargs)

    return call


def untraced(cls: Class) -> Class:
    """Covers the class's public methods, under any name, and all that they call."""
    for name, method in list(vars(cls).items()):
        if inspect.isfunction(method) and not method.__name__.startswith("_"):
            setattr(cls, name, _wrapped(method))
    return cls
