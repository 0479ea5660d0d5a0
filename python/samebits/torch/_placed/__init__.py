"""Tensors that stay on a GPU backend: PyTorch's device `samebits`."""

import threading
from typing import TypeVar

import torch
from torch import Tensor, nn

from ... import _backend
from ..._errors import BadType, Unsupported
from . import memory, trainer

T = TypeVar("T", bound=Tensor | nn.Module)
_registering = threading.Lock()


def _device_of(backend: str) -> torch.device:
    chosen = _backend.choose(backend)
    if chosen.name in ("cpu", "reference"):
        return torch.device("cpu")
    if chosen.name.startswith("cuda") and torch.cuda.is_available() and not torch.version.hip:
        return torch.device(chosen.name)
    from . import device

    with _registering:
        device.register(chosen)
    if memory.backend.name != chosen.name:
        raise Unsupported(
            f"tensors have been placed on {memory.backend.name}, and a process can place them on "
            f"only one backend, so not on {chosen.name}"
        )
    trainer.meet()
    return memory.device()


def place(module_or_tensor: T, backend: str) -> T:
    """Moves a module, in place, or a tensor to a backend, where it stays from op to op.

    Gradients and optimizer state follow their parameter, and tied weights stay tied. `.cpu()`
    brings it back. On `wgpu` its device is `samebits`, which the first call adds to PyTorch.
    """
    if not isinstance(module_or_tensor, Tensor | nn.Module):
        found = type(module_or_tensor).__name__
        raise BadType(f"place takes a module or a tensor, and this is a {found}")
    if not isinstance(backend, str):
        raise BadType(f'backend is {backend!r}; expected a name, such as "wgpu"')
    return module_or_tensor.to(_device_of(backend))  # type: ignore[return-value]
