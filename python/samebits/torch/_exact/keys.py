"""All that `exact` uses of PyTorch's dispatcher, whose Python interface is private.

It borrows two dispatch keys that PyTorch leaves unused. A thread is in a scope while it has both.
"""

import contextlib
import ctypes
import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

import torch

from ..._scopes import wrap

_C: Any = torch._C
Op: TypeAlias = Any
"""One overload, such as `torch.ops.aten.add.Tensor`."""

ABOVE = "TESTING_ONLY_GenericMode"
"""Before `torch.func`'s transforms, autocast and autograd."""
BELOW = "CustomRNGKeyId"
"""After them, and after tensor subclasses: the last stop before a device's kernel."""
_LAYOUTS = "Sparse", "SparseCsr", "MkldnnCPU", "NestedTensor"
"""Their kernels come before `BELOW`, so a scope switches them off."""
_SLOT = "samebits.exact"

key: Callable[[str], Any] = _C._parse_dispatch_key
is_autocasting: Callable[[], bool] = _C._is_any_autocast_enabled
unsafe_view = torch.ops.aten._unsafe_view.default._op
"""A reshaped tensor that autograd does not take for a view."""


def _set(*names: str) -> Any:
    keys = _C.DispatchKeySet(key(names[0]))
    return keys | _set(*names[1:]) if names[1:] else keys


_OURS, _AUTOCAST = _set(ABOVE, BELOW), _set("AutocastCPU", "AutocastCUDA", "AutocastPrivateUse1")
_BELOW = key(BELOW)


@functools.cache
def library(name: str, key: str) -> torch.library.Library:
    """Its kernels last as long as it does."""
    return torch.library.Library(name, "IMPL", key)


def is_inside() -> bool:
    return bool(_C._dispatch_tls_is_dispatch_key_included(_BELOW))


scope: Callable[[], Any] = functools.partial(_C._get_obj_in_tls, _SLOT)
"""That of a thread which is inside one. Autograd's threads inherit it with the keys."""


def _stash(value: object) -> None:
    # Replacing a value by itself would hide whether a reference was taken.
    if _C._is_key_in_tls(_SLOT) and scope() is value:
        return
    held = sys.getrefcount(value)
    _C._stash_obj_in_tls(_SLOT, value)
    if sys.getrefcount(value) == held:
        # Older versions later give up a reference that they never took.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))


def switch(new: object | None) -> None:
    """Puts this thread in a scope, or in none."""
    for name in ABOVE, BELOW:
        _C._dispatch_tls_set_dispatch_key_included(key(name), new is not None)
    for name in _LAYOUTS:
        _C._dispatch_tls_set_dispatch_key_excluded(key(name), new is not None)
    if new is not None or not hasattr(_C, "_remove_obj_from_tls"):
        _stash(object() if new is None else new)
    elif _C._is_key_in_tls(_SLOT):
        _C._remove_obj_from_tls(_SLOT)


def by_pytorch(function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    with _C._ExcludeDispatchKeyGuard(_OURS):
        return function(*arguments, **keywords)


@contextlib.contextmanager
def outside() -> Iterator[None]:
    """Like `by_pytorch`, for tensors of any layout."""
    inner = scope()
    switch(None)
    try:
        yield
    finally:
        switch(inner)


def without_autocast() -> Any:
    return _C._ExcludeDispatchKeyGuard(_AUTOCAST)


def onward(op: Op) -> Callable[..., Any]:
    """Calls the op's kernel for the dispatch keys that it is given first."""
    return op._handle.redispatch_boxed  # type: ignore[no-any-return]


op_names: Callable[[], list[str]] = _C._dispatch_get_all_op_names


def ops_named(names: Iterable[str]) -> Iterator[Op]:
    for name in names:
        library, _, rest = name.partition("::")
        packet, _, overload = rest.partition(".")
        # An op whose library has been deleted can still be listed.
        with contextlib.suppress(AttributeError):
            yield getattr(getattr(getattr(torch.ops, library), packet), overload or "default")


def has_kernel(op: Op, *names: str) -> bool:
    return any(_C._dispatch_has_kernel_for_dispatch_key(op.name(), name) for name in names)


def arguments_of(op: Op) -> list[Any]:
    """Without those that only take results."""
    return [each for each in op._schema.arguments if not each.is_out]


def outs_of(op: Op) -> list[str]:
    return [each.name for each in op._schema.arguments if each.is_out]


def name_of(op: Op) -> str:
    """Without its library and overload."""
    return str(op._schema.name.partition("::")[2])


def compile_nothing_inside() -> None:
    """Makes `torch.compile` run its function as written, in threads that are in a scope."""
    from torch._dynamo.eval_frame import DynamoStance

    def read(stance: object) -> str:
        return "force_eager" if is_inside() else str(vars(stance)["stance"])

    def write(stance: object, value: str) -> None:
        vars(stance)["stance"] = value

    DynamoStance.stance = property(read, write)  # type: ignore[assignment]


def around_control_flow(wrapper: Callable[..., Any]) -> None:
    """Wraps the call of `torch.cond`, `flex_attention` and the other ops that take functions."""
    from torch._functorch.autograd_function import custom_function_call

    def dispatch(usual: Callable[..., Any], op: Any, /, *arguments: Any, **keywords: Any) -> Any:
        chosen = usual if op is custom_function_call else functools.partial(wrapper, usual)
        return chosen(op, *arguments, **keywords)

    # This one only takes an `autograd.Function` through `torch.func`'s transforms.
    for name in ABOVE, BELOW:
        custom_function_call.fallthrough(key(name))
    wrap(torch._ops.HigherOrderOperator, "dispatch", dispatch)


def is_in_compiled_function() -> bool:
    return _C._dynamo.eval_frame.get_eval_frame_callback() not in (None, False)


def optimize_scripts(enabled: bool) -> bool:
    """Whether this thread's TorchScript may fuse ops. It gives the setting before."""
    return bool(_C._get_graph_executor_optimize(enabled))


def on_cpu(op: Op) -> Callable[..., Any]:
    """Its kernel for the CPU, whatever the device of its tensors."""
    return functools.partial(op._op_dk, _C.DispatchKey.CPU)


def decomposed(op: Op, *arguments: Any) -> Any:
    """PyTorch's own composition of other ops."""
    return op._op_dk(_C.DispatchKey.CompositeImplicitAutograd, *arguments)
