"""What becomes of a call that no kernel of ours takes."""

import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..._errors import Unsupported, warn
from . import keys
from .keys import Op

_NOT_THE_USERS = "samebits", "torch"


class Refused(Unsupported):
    pass


def tensors_in(*values: Any) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(*value)


def is_inexact(value: Any) -> bool:
    """For a tensor or a type."""
    dtype = getattr(value, "dtype", value)
    return isinstance(dtype, torch.dtype) and (dtype.is_floating_point or dtype.is_complex)


def _users_line() -> str:
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in _NOT_THE_USERS:
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def refuse(op: Op, arguments: Any, keywords: Any, detail: str = "") -> Any:
    """Raises, unless the scope lets PyTorch run the op."""
    scope, name = keys.scope(), op._schema.name
    message = f"exact() has no {name}{detail}, which {_users_line()} calls"
    if scope.strict:
        raise Refused(f"{message}; with strict=False PyTorch runs it, and its bits may vary")
    if name not in scope.warned:
        scope.warned.add(name)
        warn(f"{message}, so PyTorch runs it, and its bits may vary")
    with keys.outside():
        return pass_on(op, arguments, keywords)


def pass_on(op: Op, arguments: Any, keywords: Any) -> Any:
    """Lets PyTorch run it. A number that stood for a tensor in the dispatcher becomes one again."""
    if any(isinstance(each, int | float) for each in arguments[:3]):
        arguments, beside = list(arguments), next(tensors_in(*arguments), None)
        for index, (value, declared) in enumerate(
            zip(arguments, op._schema.arguments, strict=False)
        ):
            if isinstance(value, int | float) and isinstance(declared.type, torch.TensorType):
                dtype = torch.result_type(value if beside is None else beside, value)
                dtype = torch.float64 if beside is None and dtype.is_floating_point else dtype
                arguments[index] = torch.tensor(value, dtype=dtype, device="cpu")
    return keys.by_pytorch(op, *arguments, **keywords)


def oddity(tensors: list[Tensor]) -> str:
    """What keeps these from any kernel, to follow an op's name."""
    for each in tensors:
        if each.layout != torch.strided or each.is_nested or each.is_quantized:
            return " for sparse, nested, quantized or mkldnn tensors"
        if each.is_complex():
            return f" for {each.dtype}"
    return ""


def has_no_values(arguments: Any, keywords: Any) -> bool:
    given = [*arguments, *keywords.values()]
    devices = [each for each in given if isinstance(each, torch.device)]
    return any(each.type == "meta" for each in devices + [it.device for it in tensors_in(*given)])


def unlisted(op: Op, /, *arguments: Any, **keywords: Any) -> Any:
    """PyTorch may work out shapes, and compute on integers."""
    tensors = list(tensors_in(*arguments, *keywords.values()))
    if has_no_values(arguments, keywords):
        return pass_on(op, arguments, keywords)
    odd, floats = oddity(tensors), {str(each.dtype) for each in tensors if is_inexact(each)}
    has_floats_inside = "upsample" in op.name() or torch.Tag.nondeterministic_seeded in op.tags
    if not (odd or floats or has_floats_inside):
        result = pass_on(op, arguments, keywords)
        made = list(tensors_in(result))
        if not (any(map(is_inexact, made)) or oddity(made)):
            return result
    return refuse(
        op, arguments, keywords, odd or (f" for {', '.join(sorted(floats))}" * bool(floats))
    )
