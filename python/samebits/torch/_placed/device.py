"""Adds the device to PyTorch, and mends what takes it for one with an allocator and streams."""

import contextlib
import functools
import types
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ... import _arrays, _native
from ..._arrays import PLACED, is_placed
from ..._errors import Unsupported
from ..._scopes import wrap
from . import guard, memory, routing

_C: Any = torch._C
_UNUSED = "privateuseone"
"""The name of PyTorch's one spare device type, until a library takes it."""
_up_to_date = weakref.WeakSet[torch.optim.Optimizer]()
"""The optimizers whose state has followed since a parameter last moved."""


def _synchronize(device: object = None) -> None:
    torch.zeros(1, device=PLACED).item()


def _module() -> types.ModuleType:
    """`torch.samebits`. Random numbers are keyed by the CPU's generator, so it has none."""
    module = types.ModuleType(f"torch.{PLACED}")
    vars(module).update(
        is_available=lambda: True,
        is_initialized=lambda: True,
        device_count=lambda: 1,
        current_device=lambda: 0,
        set_device=lambda device: None,
        device=lambda device: contextlib.nullcontext(),
        synchronize=_synchronize,
        get_amp_supported_dtype=lambda: [torch.bfloat16, torch.float16],
        manual_seed_all=lambda seed: None,
        get_rng_state=lambda device=None: torch.empty(0, dtype=torch.uint8, device="cpu"),
        set_rng_state=lambda state, device=None: None,
        _is_in_bad_fork=lambda: False,
    )
    return module


def _new_storage(usual: Callable[..., Any], kind: type, *given: Any, **options: Any) -> Any:
    if options.get("device") is None or torch.device(options["device"]).type != PLACED:
        return usual(kind, *given, **options)
    if given and not isinstance(given[0], int):
        return torch.tensor(given[0], dtype=torch.uint8, device=PLACED).untyped_storage()
    return memory.storage(given[0] if given else 0)


def _refused_if_placed(name: str, usual: Callable[..., Any], storage: Any, /, *rest: Any) -> Any:
    if storage.device.type == PLACED:
        raise Unsupported(f"the storage of a placed tensor has no {name}; call .cpu() first")
    return usual(storage, *rest)


def _resize(usual: Callable[..., Any], storage: Any, size: int) -> Any:
    return memory.resize(storage, size) if storage.device.type == PLACED else usual(storage, size)


def _write_file(usual: Callable[..., None], storage: Any, /, *rest: Any) -> None:
    usual(storage.cpu() if storage.device.type == PLACED else storage, *rest)


def _mend_storages() -> None:
    storage: Any = torch.UntypedStorage
    storage.__new__ = staticmethod(functools.partial(_new_storage, storage.__new__))
    wrap(storage, "resize_", _resize)
    # Each would follow the address, or ask for an allocator.
    for name in "new", "_byteswap", "_set_from_file":
        wrap(storage, name, functools.partial(_refused_if_placed, name))
    wrap(storage, "_write_file", _write_file)
    # A file must also open in a process that has placed nothing.
    torch.serialization.register_package(
        11, lambda it: "cpu" if it.device.type == PLACED else None, lambda it, place: None
    )


def _same_parameters(
    usual: Callable[..., Any], module: nn.Module, *given: Any, **named: Any
) -> Any:
    """Between these devices PyTorch makes new parameters, which ties and optimizers would miss."""
    before = {name: it for name, it in module._parameters.items() if it is not None}
    result = usual(module, *given, **named)
    for name, old in before.items():
        new = module._parameters.get(name)
        if new is None or new is old or is_placed(old) == is_placed(new):
            continue
        if not (old.is_meta or new.is_meta):
            _C._swap_tensor_impl(old, new)
            module._parameters[name] = old
            _up_to_date.clear()
            # To set them is to attach them.
            for hooks in "_backward_hooks", "_post_accumulate_grad_hooks":
                if getattr(old, hooks) is not None:
                    setattr(old, hooks, getattr(old, hooks))
    return result


def _follow_parameters(optimizer: torch.optim.Optimizer, *step: Any) -> None:
    """State that was made before its parameter moved. A count of steps stays on the host."""
    if optimizer in _up_to_date:
        return
    for parameter, state in optimizer.state.items():
        for name, each in state.items() if isinstance(state, dict) else ():
            if isinstance(each, Tensor) and each.ndim and is_placed(each) != is_placed(parameter):
                state[name] = each.to(parameter.device)
    _up_to_date.add(optimizer)


def _no_accelerator(usual: Callable[..., Any], *given: Any, **named: Any) -> Any:
    """Data loaders and optimizers would ask it for pinned memory and streams."""
    found = usual(*given, **named)
    return None if found is not None and found.type == PLACED else found


def register(backend: _native.Device) -> None:
    """Only the first call does anything."""
    if _arrays.placed is not None:
        return
    registration = torch.utils.backend_registration
    if not hasattr(registration, "_setup_privateuseone_for_python_backend"):
        raise Unsupported(f"place needs a newer PyTorch than {torch.__version__}, such as 2.16")
    if (taker := _C._get_privateuse1_backend_name()) != _UNUSED:
        raise Unsupported(f"place needs PyTorch's one spare device type, which {taker} has taken")
    registration._setup_privateuseone_for_python_backend(PLACED, _module(), None, guard.new())
    memory.backend, _arrays.placed = backend, memory
    routing.register()
    _mend_storages()
    wrap(nn.Module, "_apply", _same_parameters)
    register_optimizer_step_pre_hook(_follow_parameters)
    wrap(torch.accelerator, "current_accelerator", _no_accelerator)
    wrap(torch.accelerator, "empty_cache", lambda usual: None)
    wrap(torch.accelerator, "synchronize", lambda usual, device=None: _synchronize())
