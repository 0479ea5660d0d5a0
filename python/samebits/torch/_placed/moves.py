"""Ops that join, choose and compare. Elements move as integers of their size."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from ..._errors import BadValue
from ..._native import Expr
from . import memory
from .table import Operand, axis_of, counting, filler, fresh, is_number, moves, operand, typed

_RELATIONS = dict(
    eq="equal", ne="not_equal", lt="less", le="less_equal", gt="greater", ge="greater_equal"
)
_CONNECTIVES = dict(logical_and="bitwise_and", logical_or="bitwise_or", logical_xor="bitwise_xor")
COMPARING = {*_RELATIONS, "signbit"}
"""They read the values of floats."""


def _compared(relation: str, self: Any, other: Any) -> Tensor:
    dtype = torch.result_type(self, other)
    if dtype == torch.float64:
        return getattr(torch, relation)(self.to(dtype), other)  # type: ignore[no-any-return]
    return memory.new(Expr(_RELATIONS[relation], operand(self, dtype), operand(other, dtype)))


def truth(value: Any) -> Operand:
    return operand(value, torch.bool)


def _connected(function: str, self: Tensor, other: Tensor) -> Tensor:
    return memory.new(Expr(function, truth(self), truth(other)))


for name in _RELATIONS:
    moves(name)(functools.partial(_compared, name))
for name, function in _CONNECTIVES.items():
    moves(name)(functools.partial(_connected, function))
moves("logical_not")(lambda self: memory.new(Expr("bitwise_not", truth(self))))
moves("isnan")(lambda self: self != self)
moves("isposinf")(lambda self: self == math.inf)
moves("isneginf")(lambda self: self == -math.inf)
moves("isinf")(lambda self: self.isposinf() | self.isneginf())


@moves()
def signbit(self: Tensor) -> Tensor:
    return (self.view(memory.bits_type(self.dtype)) if self.is_floating_point() else self) < 0


@moves()
def equal(self: Tensor, other: Tensor) -> bool:
    return self.shape == other.shape and bool((self == other).all())


@moves()
def _assert_async(self: Tensor, assert_msg: str = "Expected a value that is not zero") -> None:
    if not self:
        raise BadValue(assert_msg)


def bits_of(value: Any, dtype: torch.dtype) -> Operand:
    """Its bits once it has that type."""
    value = typed(value, dtype)
    return value.view(memory.bits_type(dtype)).item() if is_number(value) else memory.bits(value)


@moves()
def where(condition: Tensor, self: Any, other: Any) -> Tensor:
    dtype = torch.result_type(self, other)
    first, second = (typed(each, dtype) for each in (self, other))
    # Two numbers would not tell the engine their type.
    chosen = memory.bits(first) if is_number(second) else bits_of(first, dtype)
    flags = truth(condition.to(memory.device()))
    return memory.new(Expr("select", flags, chosen, bits_of(second, dtype)), dtype)


@moves()
def masked_fill_(self: Tensor, mask: Tensor, value: Any) -> Tensor:
    if mask.dtype != torch.bool:
        raise BadValue(f"masked_fill: the mask is {mask.dtype}; expected torch.bool")
    return self.copy_(where(mask, filler(value, self.dtype), self))


@moves()
def cat(tensors: list[Tensor], dim: int) -> Tensor:
    like = torch.cat([torch.empty_like(each, device="meta") for each in tensors], dim)
    joined, start = torch.empty_like(like, device=memory.device()), 0
    for each in filter(Tensor.numel, tensors):
        joined.narrow(dim, start, each.size(dim)).copy_(each)
        start += each.size(dim)
    return joined


def _triangle(relation: str, self: Tensor, diagonal: int) -> Tensor:
    if self.ndim < 2:
        raise BadValue(f"a triangle needs two dimensions, and the tensor is {list(self.shape)}")
    rows, columns = counting(self.size(-2)), counting(self.size(-1))
    is_kept = _compared(relation, columns - rows[:, None], diagonal)
    return where(is_kept, self, typed(0, self.dtype))


moves("tril")(functools.partial(_triangle, "le"))
moves("triu")(functools.partial(_triangle, "ge"))


@moves()
def flip(self: Tensor, dims: list[int]) -> Tensor:
    if len({axis_of(self, dim) for dim in dims}) < len(dims):
        raise BadValue(f"flip: {dims} names a dimension twice")
    flipped = self
    for dim in dims if self.ndim else []:
        flipped = flipped.index_select(dim, self.size(dim) - 1 - counting(self.size(dim)))
    return torch.empty_like(self).copy_(flipped)


@moves()
def roll(self: Tensor, shifts: list[int], dims: list[int]) -> Tensor:
    if not dims:
        return roll(self.flatten(), shifts, [0]).view(self.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        pieces = self.tensor_split([-shift % max(self.size(dim), 1)], dim)
        self = cat([pieces[1], pieces[0]], dim)
    return self


@moves()
def channel_shuffle(self: Tensor, groups: int) -> Tensor:
    return fresh(self.unflatten(1, (groups, -1)).transpose(1, 2)).view(self.shape)
