"""Which device a call runs on."""

import functools
import os
import sys
from collections.abc import Callable

from . import _native

_chosen: str | None = None
of_scope: Callable[[int | None], str | None] | None = None
"""Set by `exact`: this thread's backend for an input on that card, if it is in a scope."""


def devices() -> list[str]:
    """The names of this machine's backends."""
    return _native.device_names()


def set_backend(name: str | None) -> None:
    """Sets the backend of all threads' calls that name none. `None` restores the default.

    The default is `SAMEBITS_BACKEND`; else the card that a CUDA input is on; else `auto`.
    """
    global _chosen
    if name is not None:
        _native.ensure_available(name)
    _chosen = name


def default() -> str:
    return _chosen or os.environ.get("SAMEBITS_BACKEND") or "auto"


def ensure_available() -> None:
    """Raises if the default backend is missing. It opens no CUDA card."""
    _native.ensure_available(default())


def _card_of_this_rank() -> int | None:
    """The card that PyTorch has been told to use, unless that is the first."""
    torch = sys.modules.get("torch")
    if torch is None or torch.version.hip or not torch.cuda.is_initialized():
        return None
    return int(torch.cuda.current_device()) or None


@functools.cache
def _cpu() -> _native.Device:
    return _native.Device("cpu")


def choose(backend: str | None = None, card: int | None = None) -> _native.Device:
    """The device for a call whose first input is on this CUDA card, if on any."""
    if backend is None:
        backend = (of_scope and of_scope(card)) or default()
    if backend == "cpu":
        return _cpu()
    if backend in ("auto", "cuda") and card is None:
        card = _card_of_this_rank()
        if backend == "auto" and card is not None:
            return _native.Device.auto(card)
    if backend in ("auto", "cuda") and card is not None:
        backend = f"cuda:{card}"
    return _native.Device(backend)


def is_cuda() -> bool:
    """Whether a card has been chosen by name, for inputs on the host."""
    return ((of_scope and of_scope(None)) or default()).startswith("cuda")


def traffic(backend: str | None = None) -> dict[str, int]:
    """What has passed between the host and a GPU backend so far. On `cpu` all four counts are 0.

    `uploaded` and `downloaded` are bytes, `launches` is kernels, and `waits` is how often the host
    has waited for the device. Take the difference over a step that is not the first.
    """
    return dict(choose(backend).traffic())
