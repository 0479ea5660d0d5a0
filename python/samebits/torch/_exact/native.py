"""The kernels that are written in Rust."""

import functools
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from ... import _arrays, _native
from ..._errors import BadType
from .._private import to_capsule
from . import keys
from .refusal import oddity, tensors_in

TYPES = {
    torch.float64: "f64",
    torch.float32: "f32",
    torch.bfloat16: "bf16",
    torch.float16: "f16",
    torch.int64: "i64",
    torch.int32: "i32",
    torch.int16: "i16",
    torch.int8: "i8",
    torch.uint8: "u8",
    torch.bool: "bool",
}
_TORCH = SimpleNamespace(
    tensor=Tensor,
    names=TYPES,
    empty={
        name: functools.partial(torch.empty_strided, dtype=dtype, device=torch.device("cpu"))
        for dtype, name in TYPES.items()
    },
    default_type=torch.get_default_dtype,
    to_capsule=to_capsule,
    has_exchange_api=hasattr(Tensor, "__dlpack_c_exchange_api__"),
    scope=keys.scope,
)
_SIGNATURES: dict[str, tuple[int, list[str]]] = {
    name: (index, arguments.split())
    for index, (name, arguments) in enumerate(_native.kernel_signatures())
}


def serves(name: str, given: Sequence[str]) -> bool:
    """Whether a kernel understands all these arguments, and needs no other."""
    if name not in _SIGNATURES:
        return False
    known = _SIGNATURES[name][1]
    needed = {each for each in known if not each.endswith("?")}
    return needed <= set(given) <= {each.rstrip("?") for each in known}


def _is_elsewhere(tensors: list[Tensor]) -> bool:
    """Whether a kernel could take them, but not by itself."""
    is_readable = not oddity(tensors) and all(each.dtype in TYPES for each in tensors)
    is_real = not any(each.is_meta for each in tensors)
    return is_readable and is_real and any(each.is_neg() or not each.is_cpu for each in tensors)


def _lent(tensor: Tensor) -> object:
    return _arrays.placed.read(tensor) if _arrays.is_placed(tensor) else _arrays.capsule(tensor)[0]


def kernel(
    name: str, defaults: dict[str, Any], otherwise: Callable[..., Any], in_place: bool = False
) -> Callable[..., Any]:
    """`defaults` has every argument, in order. `otherwise` takes the calls that it cannot."""

    def elsewhere(*arguments: Any, **keywords: Any) -> Any:
        values = list((defaults | dict(zip(defaults, arguments, strict=False)) | keywords).values())
        tensors = list(tensors_in(*values))
        is_plain = not any(
            isinstance(each, torch.device | torch.layout | torch.memory_format)
            or (isinstance(each, torch.dtype) and each not in TYPES)
            for each in values
        )
        if not in_place and is_plain and _is_elsewhere(tensors):
            first = next((each for each in tensors if not each.is_cpu), tensors[0])
            call = _arrays.Call(first)
            lent = [_lent(it) if isinstance(it, Tensor) else it for it in values]
            engine = _native.Engine(call.device, keys.scope().accumulate)
            if results := direct.compute(engine, tuple(lent)):
                give = _arrays.placed.new if _arrays.is_placed(first) else call.give
                return tuple(map(give, results)) if results[1:] else give(results[0])
        return otherwise(*arguments, **keywords)

    direct = _native.Kernel(
        _SIGNATURES[name][0], list(defaults.items()), in_place, _TORCH, elsewhere
    )
    return direct


@functools.cache
def primitive(name: str, in_place: bool = False) -> Callable[..., Tensor]:
    """A kernel for compositions to call, with the arguments that it needs."""

    def unfit(*arguments: Any) -> Any:
        types = ", ".join(str(each.dtype) for each in tensors_in(*arguments))
        raise BadType(f"{name} cannot take tensors of {types}")

    def by_copy(first: Tensor, *rest: Any) -> Tensor:
        return first.copy_(primitive(name)(first, *rest))

    needed = [each for each in _SIGNATURES[name][1] if not each.endswith("?")]
    return kernel(name, dict.fromkeys(needed), by_copy if in_place else unfit, in_place)
