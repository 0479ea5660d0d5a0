"""Arithmetic in f64, where IEEE fixes the result. These take the calls that the kernels leave.

NumPy does each step by itself. PyTorch may fuse two, or multiply by a reciprocal.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..compose import Missing, composes
from ..keys import by_pytorch
from ..refusal import tensors_in
from .reductions import pairwise, rows_of


def _step(function: Callable[..., Any], *operands: Any) -> Tensor:
    tensors = list(tensors_in(*operands))
    if (
        not any(each.dtype == torch.float64 for each in tensors)
        and torch.get_default_dtype() != torch.float64
    ):
        raise Missing(f"for {', '.join(sorted({str(each.dtype) for each in tensors}))}")
    arrays = [
        it.double().numpy(force=True) if isinstance(it, Tensor) else float(it) for it in operands
    ]
    with np.errstate(all="ignore"):
        found = np.asarray(function(*arrays))
    device = next((each.device for each in tensors if not each.is_cpu), "cpu")
    return torch.tensor(np.where(np.isnan(found), math.nan, found), device=device)


@composes(widens=False)
def add(self: Tensor, other: Tensor, alpha: float = 1) -> Tensor:
    return _step(lambda a, b: a + b * alpha, self, other)


@composes(widens=False)
def sub(self: Tensor, other: Tensor, alpha: float = 1) -> Tensor:
    return _step(lambda a, b: a - b * alpha, self, other)


@composes(widens=False)
def rsub(self: Tensor, other: Tensor, alpha: float = 1) -> Tensor:
    return sub(other, self, alpha)


@composes(widens=False)
def mul(self: Tensor, other: Tensor) -> Tensor:
    return _step(np.multiply, self, other)


@composes(widens=False)
def div(self: Tensor, other: Tensor, rounding_mode: str | None = None) -> Tensor:
    if rounding_mode == "floor":
        return _step(np.floor_divide, self, other)
    return _step(
        lambda a, b: np.trunc(np.divide(a, b)) if rounding_mode else np.divide(a, b), self, other
    )


@composes(widens=False)
def addcmul(self: Tensor, tensor1: Tensor, tensor2: Tensor, value: float = 1) -> Tensor:
    return self + value * tensor1 * tensor2


@composes(widens=False)
def addcdiv(self: Tensor, tensor1: Tensor, tensor2: Tensor, value: float = 1) -> Tensor:
    return self + value * tensor1 / tensor2


@composes("pow", widens=False)
def power(self: Tensor, exponent: float) -> Tensor:
    if isinstance(exponent, Tensor) or exponent not in (0.5, 1, 2):
        raise Missing("for torch.float64, but for squares and square roots")
    return _step({0.5: np.sqrt, 1: np.positive, 2: np.square}[exponent], self)


@composes(widens=False)
def clamp(self: Tensor, min: Any, max: Any) -> Tensor:
    raised = self if min is None else _step(_larger, self, min)
    return raised if max is None else _step(_smaller, raised, max)


def _larger(a: Any, b: Any) -> Any:
    """Which of two equal zeros NumPy gives depends on the machine."""
    return np.where(a == b, np.where(np.signbit(a), b, a), np.maximum(a, b))


def _smaller(a: Any, b: Any) -> Any:
    return -_larger(-a, -b)


def _unary(function: Callable[..., Any], self: Tensor) -> Tensor:
    return _step(function, self)


def _binary(function: Callable[..., Any], self: Tensor, other: Tensor) -> Tensor:
    return _step(function, self, other)


_UNARY: dict[str, Callable[..., Any]] = {
    "abs": np.abs,
    "neg": np.negative,
    "sqrt": np.sqrt,
    "reciprocal": np.reciprocal,
    "floor": np.floor,
    "ceil": np.ceil,
    "trunc": np.trunc,
    "round": np.rint,
    "sign sgn": lambda x: np.sign(np.nan_to_num(x)),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "relu": lambda x: _larger(x, 0.0),
}
_BINARY: dict[str, Callable[..., Any]] = {
    "maximum": _larger,
    "minimum": _smaller,
    "fmod": np.fmod,
    "remainder": np.remainder,
    "floor_divide": np.floor_divide,
}
for names, function in _UNARY.items():
    composes(names, widens=False)(functools.partial(_unary, function))
for names, function in _BINARY.items():
    composes(names, widens=False)(functools.partial(_binary, function))
composes("clamp_min", widens=False)(lambda self, min: clamp(self, min, None))
composes("clamp_max", widens=False)(lambda self, max: clamp(self, None, max))


@composes("sum", widens=False)
def total(self: Tensor, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Any:
    if not (dtype or self.dtype).is_floating_point:
        return by_pytorch(self.to(dtype).sum, dim, keepdim, dtype=dtype)
    rows, shape = rows_of(self.double(), dim, keepdim)
    return (pairwise(rows, torch.add, 0) + 0.0).view(shape).to(dtype or self.dtype)


@composes(widens=False)
def mean(self: Tensor, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Any:
    sums = self.sum(dim, keepdim, dtype=dtype)
    return sums / (self.numel() // max(sums.numel(), 1))


@composes("amax", widens=False)
def largest(self: Tensor, dim: Any = None, keepdim: bool = False) -> Any:
    return by_pytorch(self.amax, dim or [], keepdim) + 0.0


@composes("amin", widens=False)
def smallest(self: Tensor, dim: Any = None, keepdim: bool = False) -> Any:
    return by_pytorch(self.amin, dim or [], keepdim) + 0.0


composes("max", widens=False)(lambda self: largest(self))
composes("min", widens=False)(lambda self: smallest(self))


@composes(widens=False)
def linalg_vector_norm(self: Tensor, ord: float, dim: Any, keepdim: bool, dtype: Any) -> Tensor:
    sizes = self.to(dtype or self.dtype).abs()
    if ord == math.inf:
        return sizes.amax(dim or [], keepdim)
    return sizes.pow(ord).sum(dim, keepdim).pow(1 / ord)
