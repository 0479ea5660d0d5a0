"""Ops that order. Floats become integer keys, and among equal keys the first comes first."""

from typing import Any

import torch
from torch import Tensor

from ...._errors import BadValue
from ..compose import composes
from ..keys import by_pytorch
from ..native import primitive

ordering = composes(integers=True, widens=False)


def _keys(x: Tensor, flipped: bool = False) -> Tensor:
    """Their order is that of `x`, or the opposite if `flipped`. Either way, NaN is the largest."""
    if not x.is_floating_point():
        keys = x.long() ^ torch.iinfo(torch.int64).min if x.dtype == torch.uint64 else x.long()
        return ~keys if flipped else keys
    x = -x if flipped else x
    if x.dtype != torch.float64:
        return primitive("samebits::order_key")(x)
    bits, largest = x.view(torch.int64), torch.iinfo(torch.int64).max
    return torch.where(bits < 0, -(bits & largest), bits).masked_fill(x.isnan(), largest)


def order_of(x: Tensor, dim: int, descending: bool = False) -> Tensor:
    order: Tensor = by_pytorch(_keys(x).sort, stable=True, dim=dim, descending=descending)[1]
    return order


def _taken(x: Tensor, dim: int, index: Tensor, keepdim: bool = True) -> tuple[Tensor, Tensor]:
    values = x.gather(dim, index)
    return (values, index) if keepdim else (values.squeeze(dim), index.squeeze(dim))


@ordering
def sort(self: Tensor, dim: int, descending: bool, stable: Any = None) -> tuple[Tensor, Tensor]:
    return _taken(self, dim, order_of(self, dim, descending))


@ordering
def topk(self: Tensor, k: int, dim: int, largest: bool, sorted: bool) -> tuple[Tensor, Tensor]:
    count = self.size(dim) if self.ndim else 1
    if not 0 <= k <= count:
        raise BadValue(f"topk: k is {k}, and there are {count} elements")
    if self.ndim == 0 or (keys := _keys(self)).dtype != torch.int32:
        order = order_of(self, dim, largest)
        return _taken(self, dim, order.narrow(dim, 0, k) if self.ndim else order)

    def without_ties() -> Tensor:
        places = torch.arange(count, device=self.device).view(-1, *[1] * (~dim % self.ndim))
        return (keys.long() * 2**32 + (-places if largest else places)).topk(k, dim, largest)[1]

    return _taken(self, dim, by_pytorch(without_ties))


@composes(widens=False)
def argmax(self: Tensor, dim: int | None, keepdim: bool) -> Tensor:
    return _keys(self).argmax(dim, keepdim)


@composes(widens=False)
def argmin(self: Tensor, dim: int | None, keepdim: bool) -> Tensor:
    return _keys(self, True).argmax(dim, keepdim)


@composes("max", widens=False)
def largest(self: Tensor, dim: int, keepdim: bool) -> tuple[Tensor, Tensor]:
    return _taken(self, dim, argmax(self, dim, True), keepdim)


@composes("min", widens=False)
def smallest(self: Tensor, dim: int, keepdim: bool) -> tuple[Tensor, Tensor]:
    return _taken(self, dim, argmin(self, dim, True), keepdim)


@composes(widens=False)
def cummax(self: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    return _taken(self, dim, _keys(self).cummax(dim)[1])


@composes(widens=False)
def cummin(self: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    return _taken(self, dim, _keys(self, True).cummax(dim)[1])


@ordering
def kthvalue(self: Tensor, k: int, dim: int, keepdim: bool) -> tuple[Tensor, Tensor]:
    order = order_of(self, dim)
    if not 1 <= k <= (count := self.size(dim) if self.ndim else 1):
        raise BadValue(f"kthvalue: k is {k}, and there are {count} elements")
    return _taken(self, dim, order.narrow(dim, k - 1, 1) if self.ndim else order, keepdim)


def _median(x: Tensor, dim: int | None, keepdim: bool, skips_nan: bool) -> Any:
    if dim is None:
        return (
            _median(x.flatten(), 0, False, skips_nan)[0] if x.numel() else x.new_full((), torch.nan)
        )
    numbers, is_tainted = (~x.isnan()).sum(dim, True), x.isnan().any(dim, True)
    middle = ((numbers - 1) // 2).clamp_min(0)
    place = middle if skips_nan else torch.where(is_tainted, numbers, middle)
    return _taken(x, dim, order_of(x, dim).gather(dim, place), keepdim)


@ordering
def median(self: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    return _median(self, dim, keepdim, False)


@ordering
def nanmedian(self: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    return _median(self, dim, keepdim, True)


@ordering
def mode(self: Tensor, dim: int, keepdim: bool) -> tuple[Tensor, Tensor]:
    """The smallest of the commonest values, at its last place."""
    order = order_of(self, dim)
    if self.ndim:
        keys = _keys(self).gather(dim, order).movedim(dim, -1).contiguous()
        ends = torch.searchsorted(keys, keys, right=True)
        commonest = (ends - torch.searchsorted(keys, keys)).argmax(-1, keepdim=True)
        order = order.gather(dim, (ends.gather(-1, commonest) - 1).movedim(-1, dim))
    return _taken(self, dim, order, keepdim)
