"""Ops that are written in terms of others. What they call comes back through the dispatcher."""

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from . import keys
from .keys import Op
from .refusal import Refused, is_inexact, oddity, refuse, tensors_in, unlisted

F = TypeVar("F", bound=Callable[..., Any])
HALVES = torch.bfloat16, torch.float16


class Missing(Exception):
    """A composition lacks this case. The text follows the op's name in the refusal."""


def _ordinary(result: Any, inputs: list[Tensor]) -> Any:
    """Row-major, so that it can be viewed, and no view, so that it can be changed in place."""
    if result is None or any(result is each for each in inputs):
        return result
    return (
        keys.unsafe_view(result.contiguous(), result.shape)
        if result._is_view()
        else result.contiguous()
    )


@dataclass(frozen=True)
class Composition:
    function: Callable[..., Any]
    above: bool
    integers: bool
    widens: bool
    lays_out: bool

    @functools.cached_property
    def parameters(self) -> dict[str, inspect.Parameter]:
        """By PyTorch's names, of which one is a keyword of Python."""
        found = inspect.signature(self.function).parameters.values()
        return {each.name.removesuffix("_"): each for each in found}

    @property
    def family(self) -> str:
        """The module that has it."""
        return str(getattr(self.function, "func", self.function).__module__.rpartition(".")[2])

    def serves(self, given: Sequence[str]) -> bool:
        needed = {name for name, each in self.parameters.items() if each.default is each.empty}
        return needed <= set(given) <= self.parameters.keys()

    def run(self, given: dict[str, Any]) -> Any:
        result = self._rounded(given)
        if self.lays_out:
            return result
        inputs = list(tensors_in(*given.values()))
        if isinstance(result, tuple):
            return tuple(_ordinary(each, inputs) for each in result)
        return _ordinary(result, inputs)

    def _rounded(self, given: dict[str, Any]) -> Any:
        given = {self.parameters[name].name: value for name, value in given.items()}
        types = [each.dtype for each in tensors_in(*given.values()) if each.is_floating_point()]
        if not (self.widens and any(each in HALVES for each in [*types, given.get("dtype")])):
            return self.function(**given)
        dtype = given.get("dtype") or functools.reduce(torch.promote_types, types)
        if given.get("dtype") in HALVES:
            given |= {"self": given["self"].to(dtype), "dtype": torch.float32}
        result = self.function(**{name: widened(value) for name, value in given.items()})
        if isinstance(result, tuple):
            return tuple(each.to(dtype) if is_inexact(each) else each for each in result)
        return result.to(dtype) if is_inexact(result) else result


_compositions: dict[str, list[Composition]] = {}


def composes(
    names: str = "",
    *,
    above: bool = False,
    integers: bool = False,
    widens: bool = True,
    lays_out: bool = False,
) -> Callable[[F], F]:
    """The function serves each overload whose arguments it names, of these ops or its namesake.

    With `above`, autograd differentiates the function, so the op needs no backward op. With
    `integers`, it also takes the calls that have no floats. With `widens`, 16-bit floats come as
    f32, and results are rounded at the end. With `lays_out`, results keep the function's strides.
    """

    def add(function: F) -> F:
        for name in names.split() or [function.__name__]:
            _compositions.setdefault(name, []).append(
                Composition(function, above, integers, widens, lays_out)
            )
        return function

    return add


def composition_of(name: str, given: Sequence[str]) -> Composition | None:
    return next((each for each in _compositions.get(name, []) if each.serves(given)), None)


def widened(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and value.dtype in HALVES else value


def defaults_of(op: Op) -> dict[str, Any]:
    return {each.name: each.default_value for each in keys.arguments_of(op)}


def naming(op: Op) -> Callable[[Any, Any], dict[str, Any]]:
    """Gives all arguments of a call by name, from those that it has by place and by keyword."""
    defaults = defaults_of(op)
    # The schema gives enumerations as numbers, and calls give them as objects.
    defaults |= dict.fromkeys(defaults.keys() & {"dtype", "memory_format"})
    return lambda listed, named: defaults | dict(zip(defaults, listed, strict=False)) | named


def kernel(op: Op, composition: Composition) -> Callable[..., Any]:
    by_name = naming(op)

    def composed(*arguments: Any, **keywords: Any) -> Any:
        given = by_name(arguments, keywords)
        tensors = list(tensors_in(*given.values()))
        is_ours = composition.integers or any(map(is_inexact, [*tensors, given.get("dtype")]))
        if not is_ours or oddity(tensors) or any(each.is_meta for each in tensors):
            return unlisted(op, *arguments, **keywords)
        try:
            return composition.run(given)
        except Missing as missing:
            detail = f" {missing}"
        except Refused as refused:
            raise Refused(f"in {op._schema.name}: {refused}") from None
        return refuse(op, arguments, keywords, detail)

    return composed
