"""The ops that PyTorch computes itself on the host, and that we must on the device."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from ... import _native
from ..._native import Expr
from .._exact.compose import Composition
from .._exact.native import TYPES
from . import memory

F = TypeVar("F", bound=Callable[..., Any])
Operand = Expr | _native.Tensor | float


class Entry(NamedTuple):
    composition: Composition
    takes_floats: bool


_entries: dict[str, list[Entry]] = {}


def _serves(names: str, takes_floats: bool) -> Callable[[F], F]:
    def add(function: F) -> F:
        composition = Composition(function, False, True, widens=False, lays_out=True)
        for name in names.split() or [function.__name__]:
            _entries.setdefault(name, []).append(Entry(composition, takes_floats))
        return function

    return add


def moves(names: str = "") -> Callable[[F], F]:
    """The function serves each overload whose arguments it names, of these ops or its namesake."""
    return _serves(names, True)


def on_integers(names: str = "") -> Callable[[F], F]:
    """The same, for calls that have no floats."""
    return _serves(names, False)


def entry_of(name: str, given: Sequence[str]) -> Entry | None:
    return next((it for it in _entries.get(name, []) if it.composition.serves(given)), None)


def is_number(value: Any) -> bool:
    """PyTorch lets a scalar on the host stand beside tensors of any device."""
    return not isinstance(value, Tensor) or (value.is_cpu and value.ndim == 0)


def typed(value: Any, dtype: torch.dtype) -> Tensor:
    """A number becomes a scalar on the host."""
    if isinstance(value, Tensor):
        return value.to(dtype)
    if isinstance(value, int) and not dtype.is_floating_point and value < 2**63:
        return torch.tensor(value, device="cpu").to(dtype)
    return torch.scalar_tensor(value, dtype=dtype, device="cpu")


def filler(value: Any, dtype: torch.dtype) -> Tensor:
    """Like `typed`, but a number is converted, or refused, as by PyTorch's `fill_`."""
    if isinstance(value, Tensor):
        return value.to(dtype)
    return torch.empty((), dtype=dtype, device="cpu").fill_(value)


def operand(value: Any, dtype: torch.dtype) -> Operand:
    """Its values in that type, on which the engine must have arithmetic."""
    if is_number(value):
        return typed(value, dtype).item()
    if value.dtype in TYPES and value.dtype != torch.float64:
        return Expr("to", memory.read(value), dtype=memory.name_of(dtype))
    return memory.read(value.to(dtype))


def fresh(tensor: Tensor) -> Tensor:
    """Row-major, and no view of an input. It shares their buffer where it can."""
    return memory.write(
        torch.empty_like(tensor, memory_format=torch.contiguous_format), memory.bits(tensor)
    )


def axis_of(tensor: Tensor, dim: int) -> int:
    rank = max(tensor.ndim, 1)
    if not -rank <= dim < rank:
        raise IndexError(f"Dimension out of range (expected {-rank} to {rank - 1}, but got {dim})")
    return dim % rank


def counting(count: int) -> Tensor:
    """0, 1, 2, ... on the device, from two short lists."""
    width = 1 << (count.bit_length() + 1) // 2
    rows, columns = (torch.arange(it, device="cpu") for it in (-(-count // width), width))
    grid = Expr("addition", memory.read(rows[:, None] * width), memory.read(columns))
    return memory.new(grid).view(-1)[:count]
