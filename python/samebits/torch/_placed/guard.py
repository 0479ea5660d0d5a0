"""PyTorch's guard for a device that is written in Python, made to survive a hook that raises.

PyTorch asks the guard for its device type while that hook's exception is still pending. Its own
guard then aborts the process. Ours takes the exception, and the backward pass raises it later.
"""

import ctypes
from collections.abc import Callable
from typing import Any

import torch

from ..._scopes import wrap

_C: Any = torch._C
_raise_pending = ctypes.pythonapi.Py_IsInitialized
"""As any function of `pythonapi` does."""
_taken: list[BaseException] = []


def _device_type() -> Any:
    return _C._autograd.DeviceType.PrivateUse1


def _attribute(guard: object, name: str) -> Any:
    try:
        _raise_pending()
    except BaseException as error:
        _taken.append(error)
    return _device_type if name == "type_" else object.__getattribute__(guard, name)


def _backward(usual: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    try:
        # Autograd has threads only for the devices that there were at its first pass.
        with torch.autograd.set_multithreading_enabled(False):
            return usual(*arguments, **keywords)
    except SystemError:
        if not _taken:
            raise
    raise _taken.pop()


def new() -> Any:
    wrap(torch.autograd, "_engine_run_backward", _backward)
    return type("Guard", (_C._acc.DeviceGuard,), {"__getattribute__": _attribute})()
