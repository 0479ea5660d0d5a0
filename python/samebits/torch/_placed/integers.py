"""Arithmetic and reductions on integers and bool."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._errors import BadValue
from ..._native import Expr
from .._exact.compose import Missing
from .._exact.ops.reductions import pairwise, rows_of, scan
from . import memory
from .table import Operand, axis_of, fresh, is_number, moves, on_integers, operand, typed

_BINARY = {
    "mul": ("multiplication", "bitwise_and"),
    "maximum": ("maximum",),
    "minimum": ("minimum",),
    "fmax": ("maximum",),
    "fmin": ("minimum",),
    "bitwise_and": ("bitwise_and",),
    "bitwise_or": ("bitwise_or",),
    "bitwise_xor": ("bitwise_xor",),
}
"""The engine's function, and that for bool if it is another."""


def _binary(functions: tuple[str, ...], self: Any, other: Any) -> Tensor:
    dtype = torch.result_type(self, other)
    function = functions[-1] if dtype == torch.bool else functions[0]
    return memory.new(Expr(function, operand(self, dtype), operand(other, dtype)))


def _unary(function: str, self: Tensor) -> Tensor:
    return memory.new(Expr(function, memory.read(self)))


for name, functions in _BINARY.items():
    on_integers(name)(functools.partial(_binary, functions))
for name, function in dict(neg="negation", abs="abs", bitwise_not="bitwise_not").items():
    on_integers(name)(functools.partial(_unary, function))
on_integers("floor ceil trunc round")(lambda self: self.clone())
on_integers("nan_to_num")(lambda self, nan, posinf, neginf: self.clone())
on_integers("relu")(lambda self: self.clamp_min(0))
on_integers("sign sgn")(lambda self: self.clamp(-int(self.is_signed()), 1).to(self.dtype))


def _scaled(value: Any, alpha: int, dtype: torch.dtype) -> Any:
    return value if alpha == 1 else typed(value, dtype) * typed(alpha, dtype)


@on_integers()
def add(self: Any, other: Any, alpha: int) -> Tensor:
    other = _scaled(other, alpha, torch.result_type(self, other))
    return _binary(("addition", "bitwise_or"), self, other)


@on_integers()
def sub(self: Any, other: Any, alpha: int) -> Tensor:
    return _binary(("subtraction",), self, _scaled(other, alpha, torch.result_type(self, other)))


on_integers("rsub")(lambda self, other, alpha: sub(other, self, alpha))


@on_integers("clamp clamp_min clamp_max")
def clamp(self: Tensor, min: Any = None, max: Any = None) -> Tensor:
    if min is None and max is None:
        raise BadValue("clamp needs min or max")
    if int in (type(min), type(max)) and self.dtype not in (torch.int64, torch.bool):
        # A bound need not fit the type.
        return clamp(self.long(), min, max).to(self.dtype)
    raised = self if min is None else _binary(("maximum",), self, min)
    return raised if max is None else _binary(("minimum",), raised, max)


@on_integers("pow")
def power(self: Any, exponent: Any) -> Tensor:
    if isinstance(exponent, Tensor) or exponent < 0:
        raise Missing
    found = torch.ones_like(self, dtype=torch.result_type(self, exponent))
    for digit in f"{exponent:b}":
        found = found * found * self if digit == "1" else found * found
    return found


def _divided(self: Any, other: Any, floors: bool) -> tuple[Expr, Expr, torch.dtype]:
    """The quotient and the remainder. Shaders cannot divide 64 bits, so f32 estimates them."""
    dtype = torch.result_type(self, other)
    if other == 0 if is_number(other) else (other == 0).any():
        raise ZeroDivisionError("an integer is divided by zero")
    a, b = (operand(typed(it, dtype).to(memory.device()), torch.int64) for it in (self, other))
    quotient: Operand = 0
    rest = a
    # Each round settles 21 bits or more, and the last leaves less than the divisor.
    for _ in range(4):
        ratio = Expr("division", Expr("to", rest, dtype="f32"), Expr("to", b, dtype="f32"))
        step = Expr("to", ratio, dtype="i64")
        quotient = Expr("addition", quotient, step)
        rest = Expr("subtraction", rest, Expr("multiplication", step, b))

    def opposed(x: Operand, y: Operand) -> Expr:
        return Expr("less", Expr("bitwise_xor", x, y), 0)

    is_wrong = Expr("bitwise_and", Expr("not_equal", rest, 0), opposed(rest, b if floors else a))
    step = Expr("select", is_wrong, Expr("select", opposed(rest, b), -1, 1), 0)
    rest = Expr("subtraction", rest, Expr("multiplication", step, b))
    return Expr("addition", quotient, step), rest, dtype


def _division(part: int, floors: bool, self: Any, other: Any) -> Tensor:
    *parts, dtype = _divided(self, other, floors)
    return memory.new(Expr("to", parts[part], dtype=memory.name_of(dtype)))


on_integers("floor_divide")(functools.partial(_division, 0, True))
on_integers("remainder")(functools.partial(_division, 1, True))
on_integers("fmod")(functools.partial(_division, 1, False))


@on_integers()
def div(self: Any, other: Any, rounding_mode: str | None = None) -> Tensor:
    if rounding_mode not in ("floor", "trunc"):
        raise Missing
    return _division(0, rounding_mode == "floor", self, other)


def _shifted(shift: Callable[[Tensor, Tensor], Tensor], self: Any, other: Any) -> Tensor:
    dtype = torch.result_type(self, other)
    self, count = (typed(it, dtype).to(memory.device()).long() for it in (self, other))
    count = torch.where(count < 0, 64, count).clamp_max(64)
    # Neither half of the count makes a factor that overflows.
    powers = torch.tensor([2**it for it in range(33)], device=memory.device())
    first = count.clamp_max(32)
    return shift(shift(self, powers.take(first)), powers.take(count - first)).to(dtype)


on_integers("bitwise_left_shift __lshift__")(functools.partial(_shifted, torch.mul))
on_integers("bitwise_right_shift __rshift__")(functools.partial(_shifted, torch.floor_divide))


def _reduced(function: str, x: Tensor, dim: Any, keepdim: bool) -> Tensor:
    given = [dim] if isinstance(dim, int) else dim or range(x.ndim)
    axes = [axis_of(x, each) for each in given][: None if x.ndim else 0]
    found = memory.new(Expr(function, memory.read(x), axes=axes))
    kept = [1 if axis in axes else length for axis, length in enumerate(x.shape)]
    return found.view(kept) if keepdim else found


@on_integers("sum")
def total(self: Tensor, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    return _reduced("sum", self.to(dtype or self.dtype), dim, keepdim).to(dtype or torch.int64)


@on_integers()
def prod(self: Tensor, dtype: Any, dim: Any = None, keepdim: bool = False) -> Tensor:
    rows, shape = rows_of(self.to(dtype or torch.int64), dim, keepdim)
    return pairwise(rows, torch.mul, 1).view(shape)


on_integers("amax")(lambda self, dim, keepdim: _reduced("max", self, dim, keepdim))
on_integers("amin")(lambda self, dim, keepdim: _reduced("min", self, dim, keepdim))
on_integers("aminmax")(
    lambda self, dim, keepdim: tuple(_reduced(it, self, dim, keepdim) for it in ("min", "max"))
)
on_integers("max")(lambda self: self.amax())
on_integers("min")(lambda self: self.amin())
on_integers("cumsum")(lambda self, dim, dtype: scan(self.to(dtype or torch.int64), dim, torch.add))
on_integers("cumprod")(lambda self, dim, dtype: scan(self.to(dtype or torch.int64), dim, torch.mul))


def _tested(wants_all: bool, self: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    flags = self.bool()
    if dim == []:
        found = fresh(flags)
    elif self.numel():
        found = _reduced("min" if wants_all else "max", flags, dim, keepdim)
    else:
        found = flags.new_full(rows_of(flags, dim, keepdim)[1], wants_all)
    return found.byte() if self.dtype == torch.uint8 else found


moves("all")(functools.partial(_tested, True))
moves("any")(functools.partial(_tested, False))
moves("count_nonzero")(lambda self, dim: _reduced("sum", self.bool(), dim, False))


@on_integers()
def bincount(self: Tensor, weights: Any, minlength: int) -> Tensor:
    if weights is not None:
        raise Missing
    least, most = torch.stack([self.min(), self.max()]).tolist() if self.numel() else (0, -1)
    if self.ndim != 1 or least < 0 or minlength < 0:
        raise BadValue("bincount takes a vector of integers that are not negative")
    counts = self.new_zeros(max(most + 1, minlength), dtype=torch.int64)
    return counts.index_add_(0, self.long(), counts.new_ones(()).expand(self.shape))
