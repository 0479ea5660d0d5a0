"""Scans, and the reductions that are no kernels."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...._errors import BadValue
from ..compose import composes
from ..keys import by_pytorch

Combine = Callable[[Tensor, Tensor], Tensor]


def rows_of(x: Tensor, dim: Any, keepdim: bool) -> tuple[Tensor, list[int]]:
    """A row for each result of a reduction, and the shape of the results."""
    given = [dim] if isinstance(dim, int) else dim or range(x.ndim)
    axes = sorted(range(x.ndim)[axis] for axis in given) if x.ndim else []
    others = [axis for axis in range(x.ndim) if axis not in axes]
    shape = [
        1 if axis in axes else x.shape[axis] for axis in (range(x.ndim) if keepdim else others)
    ]
    return x.permute(others + axes).reshape(
        math.prod(shape), math.prod(x.shape[it] for it in axes)
    ), shape


def pairwise(rows: Tensor, combine: Combine, identity: float) -> Tensor:
    """In the order of a sum: neighbours in pairs, level by level."""
    if rows.shape[1] == 0:
        return rows.new_full(rows.shape[:1], identity)
    while (width := rows.shape[1]) > 1:
        paired = combine(rows[:, : width - 1 : 2], rows[:, 1::2])
        rows = torch.cat([paired, rows[:, width - width % 2 :]], 1)
    return rows[:, 0].clone()


def scan(x: Tensor, dim: int, combine: Combine) -> Tensor:
    """Each round takes in the element 1, 2, 4, ... places before, so later ones change nothing."""
    y, step = torch.atleast_1d(x).clone(), 1
    while (rest := y.size(dim) - step) > 0:
        later = y.narrow(dim, step, rest)
        later.copy_(combine(y.narrow(dim, 0, rest), later))
        step *= 2
    return y.view(x.shape) if x.ndim == 0 else y


def _typed(x: Tensor, dtype: Any) -> Tensor:
    return x.to(dtype or x.dtype)


@composes()
def cumsum(self: Tensor, dim: int, dtype: Any) -> Any:
    x = _typed(self, dtype)
    return (
        scan(x, dim, torch.add) if x.is_floating_point() else by_pytorch(x.cumsum, dim, dtype=dtype)
    )


@composes()
def cumprod(self: Tensor, dim: int, dtype: Any) -> Tensor:
    return scan(_typed(self, dtype), dim, torch.mul)


@composes("logcumsumexp _logcumsumexp")
def logcumsumexp(self: Tensor, dim: int) -> Tensor:
    return scan(self, dim, torch.logaddexp)


@composes()
def prod(self: Tensor, dtype: Any, dim: Any = None, keepdim: bool = False) -> Tensor:
    rows, shape = rows_of(_typed(self, dtype), dim, keepdim)
    return pairwise(rows, torch.mul, 1).view(shape)


@composes(integers=True)
def logsumexp(self: Tensor, dim: Any, keepdim: bool) -> Tensor:
    rows, shape = rows_of(self if self.is_floating_point() else self.float(), dim, keepdim)
    top = rows.amax(1).nan_to_num(0.0, 0.0, 0.0) if rows.shape[1] else rows.new_zeros(len(rows))
    return ((rows - top[:, None]).exp().sum(1).log() + top).view(shape)


@composes()
def var_mean(self: Tensor, dim: Any, correction: Any, keepdim: bool) -> tuple[Tensor, Tensor]:
    rows, shape = rows_of(self, dim, keepdim)
    mean, freedom = (
        rows.mean(1, keepdim=True),
        rows.shape[1] - (1 if correction is None else correction),
    )
    return ((rows - mean).square().sum(1) / max(freedom, 0)).view(shape), mean.view(shape)


@composes()
def std_mean(self: Tensor, dim: Any, correction: Any, keepdim: bool) -> tuple[Tensor, Tensor]:
    variance, mean = var_mean(self, dim, correction, keepdim)
    return variance.sqrt(), mean


@composes()
def var(self: Tensor, dim: Any, correction: Any, keepdim: bool) -> Tensor:
    return var_mean(self, dim, correction, keepdim)[0]


@composes()
def std(self: Tensor, dim: Any, correction: Any, keepdim: bool) -> Tensor:
    return std_mean(self, dim, correction, keepdim)[0]


@composes(widens=False)
def aminmax(self: Tensor, dim: int | None, keepdim: bool) -> tuple[Tensor, Tensor]:
    axes = [] if dim is None else [dim]
    return self.amin(axes, keepdim), self.amax(axes, keepdim)


@composes(widens=False)
def trace(self: Tensor) -> Tensor:
    if self.ndim != 2:
        raise BadValue(f"trace: the input is {list(self.shape)}; expected a matrix")
    return self.diagonal().sum()


@composes()
def dist(self: Tensor, other: Tensor, p: float) -> Any:
    return torch.linalg.vector_norm(self - other, p)


@composes(above=True)
def _cdist_forward(x1: Tensor, x2: Tensor, p: float, compute_mode: Any) -> Any:
    differences = x1.unsqueeze(-2) - x2.unsqueeze(-3)
    return torch.linalg.vector_norm(differences, p, -1) if x1.shape[-1] else differences.sum(-1)


@composes(above=True)
def _euclidean_dist(x1: Tensor, x2: Tensor) -> Tensor:
    squares = (
        x1.square().sum(-1).unsqueeze(-1) + x2.square().sum(-1).unsqueeze(-2) - 2 * (x1 @ x2.mT)
    )
    return squares.clamp_min(0).sqrt()


@composes(above=True)
def _pdist_forward(self: Tensor, p: float) -> Any:
    first, second = torch.triu_indices(len(self), len(self), 1, device=self.device)
    return torch.linalg.vector_norm(self[first] - self[second], p, -1)


@composes(integers=True, widens=False)
def histc(self: Tensor, bins: int, min: float, max: float) -> Any:
    x = self.flatten().float() if self.is_floating_point() else self.flatten().double()
    if min == max and x.numel():
        min, max = x.min().item(), x.max().item()
    if min == max:
        min, max = min - 1, max + 1
    if bins < 1 or not (min < max and math.isfinite(max - min)):
        raise BadValue(f"histc: {bins} bins cannot fill the range from {min} to {max}")
    places = ((x[(x >= min) & (x <= max)] - min) * bins / (max - min)).long().clamp_max(bins - 1)
    return places.bincount(minlength=bins).to(self.dtype)


@composes()
def bincount(self: Tensor, weights: Tensor, minlength: int) -> Tensor:
    return weights.new_zeros(len(self.bincount(minlength=minlength))).index_add(
        0, self.long(), weights
    )
