"""Gives the ops of aten their kernels on the device."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.library import fallthrough_kernel
from torch.utils._pytree import tree_map_only

from ..._arrays import is_placed
from ..._errors import Unsupported
from .._exact import autocast, compose, keys, scope
from .._exact.keys import Op, library
from .._exact.refusal import is_inexact, pass_on, tensors_in
from .._exact.routing import kind_of, original_of, twin_of, written, written_to_outs
from . import creation, indexing, integers, memory, moves, ordering, table

__all__ = ["creation", "indexing", "integers", "moves", "ordering", "register"]

Kernel = Callable[..., Any]
_KEY, _AUTOCAST = "PrivateUse1", "AutocastPrivateUse1"
_DESCRIBING = "as_strided view _reshape_alias unfold set_ is_set_to".split()
"""Their kernels for the CPU touch no element."""


def _has_doubles(*values: Any) -> bool:
    return any(it.dtype == torch.float64 and is_placed(it) for it in tensors_in(*values))


def _by_host(op: Op, arguments: Any, keywords: Any) -> Any:
    """For f64, which shaders lack."""
    copies = {it: it.cpu() for it in tensors_in(*arguments, *keywords.values()) if is_placed(it)}
    originals = {copy: original for original, copy in copies.items()}

    def back(result: Tensor) -> Tensor:
        if result in originals:
            return originals[result].resize_(result.shape).copy_(result)
        return result.to(memory.device())

    given = tree_map_only(Tensor, lambda it: copies.get(it, it), (arguments, keywords))
    return tree_map_only(Tensor, back, pass_on(op, *given))


def _elsewhere(op: Op, /, *arguments: Any, **keywords: Any) -> Any:
    """The only arithmetic that the device has is that of `exact`."""
    if not keys.is_inside():
        return scope.run_in_default(op, *arguments, **keywords)
    if _has_doubles(*arguments, *keywords.values()):
        return keys.by_pytorch(_by_host, op, arguments, keywords)
    types = sorted({str(each.dtype) for each in tensors_in(*arguments, *keywords.values())})
    raise Unsupported(
        f"there is no {op._schema.name} for placed tensors of {', '.join(types) or 'any type'}; "
        "bring them to the host with .cpu()"
    )


def _listed(op: Op, entry: table.Entry) -> Kernel:
    by_name = compose.naming(op)
    compares = keys.name_of(op) in moves.COMPARING

    def kernel(*arguments: Any, **keywords: Any) -> Any:
        given = by_name(arguments, keywords)
        if compares and _has_doubles(*given.values()):
            return keys.by_pytorch(_by_host, op, arguments, keywords)
        if not entry.takes_floats:
            has_floats = any(map(is_inexact, [*tensors_in(*given.values()), given.get("dtype")]))
            if has_floats or any(type(each) is float for each in given.values()):
                return _elsewhere(op, *arguments, **keywords)
        try:
            return keys.by_pytorch(entry.composition.run, given)
        except compose.Missing:
            return _elsewhere(op, *arguments, **keywords)

    return kernel


def _in_place(op: Op, inner: Kernel) -> Kernel:
    return lambda first, *rest, **keywords: written(op, first, inner(first, *rest, **keywords))


def _on_a_copy(inner: Kernel) -> Kernel:
    return lambda first, *rest, **keywords: inner(first.clone(), *rest, **keywords)


@functools.cache
def _own_kernel(op: Op) -> Kernel | None:
    names = [each.name for each in keys.arguments_of(op)] + keys.outs_of(op)
    entry = table.entry_of(keys.name_of(op), names)
    return None if entry is None else _listed(op, entry)


def _kernel(op: Op) -> Kernel | None:
    """`None` leaves the op to a kernel of PyTorch that calls other ops, or else to `_elsewhere`."""
    name, has_own_on_cpu = keys.name_of(op), keys.has_kernel(op, "CPU")
    if op is torch.ops.aten.set_.default:
        return lambda tensor: tensor.set_(memory.storage(0))
    if name in _DESCRIBING and has_own_on_cpu:
        return keys.on_cpu(op)
    if keys.has_kernel(op, "CompositeImplicitAutograd"):
        # Without a kernel, it would be split up on this device alone, and round otherwise.
        is_whole = has_own_on_cpu and kind_of(op) != "move"
        return functools.partial(_elsewhere, op) if is_whole else None
    if kernel := _own_kernel(op):
        return kernel
    original = original_of(op)
    if keys.outs_of(op):
        inner = original and _kernel(original)
        return inner and written_to_outs(op, inner)
    if name.endswith("_"):
        inner = original and _own_kernel(original)
        return inner and _in_place(op, inner)
    # PyTorch's own would do the same, once it has broadcast the input.
    if keys.has_kernel(op, "CompositeExplicitAutograd"):
        return None
    inner = (in_place := twin_of(op, f"{name}_")) and _own_kernel(in_place)
    return inner and _on_a_copy(inner)


def register() -> None:
    for op in keys.ops_named(name for name in keys.op_names() if name.startswith("aten::")):
        if kernel := _kernel(op):
            library("aten", _KEY).impl(op, kernel)
        if casting := autocast.kernel(op):
            library("aten", _AUTOCAST).impl(op, casting)
    library("_", _KEY).fallback(_elsewhere)
    library("_", _AUTOCAST).fallback(fallthrough_kernel)
