"""Activation checkpointing, with TransformerEngine's arguments."""

import functools
from collections.abc import Callable
from typing import Any

import torch.utils.checkpoint


def checkpoint(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """`torch.utils.checkpoint.checkpoint`, which also works by itself. It hands on keywords."""
    for unused in ("distribute_saved_activations", "get_rng_state_tracker", "tp_group"):
        kwargs.pop(unused, None)
    names = "use_reentrant", "preserve_rng_state", "context_fn", "determinism_check", "debug"
    own: dict[str, Any] = {"use_reentrant": False} | {
        name: kwargs.pop(name) for name in names if name in kwargs
    }
    return torch.utils.checkpoint.checkpoint(functools.partial(function, **kwargs), *args, **own)
