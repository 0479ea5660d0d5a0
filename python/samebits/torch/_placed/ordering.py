"""Sorts and searches. `exact` has turned floats into integers that have their order."""

from typing import Any

import torch
from torch import Tensor

from ..._errors import BadValue
from ..._native import Expr
from .._exact.ops.reductions import scan
from . import memory
from .table import axis_of, counting, fresh, moves, on_integers, typed

_LARGEST = torch.iinfo(torch.int64).max


def _places(x: Tensor, dim: int) -> Tensor:
    """Each element's place along `dim`."""
    return counting(x.size(dim)).view(-1, *[1] * (x.ndim - 1 - axis_of(x, dim)))


def _order(rows: Tensor) -> Tensor:
    """The stable order of each row of int64, by a bitonic network."""
    count, width = rows.shape[1], 1 << max(rows.shape[1] - 1, 0).bit_length()
    values = memory.read(torch.nn.functional.pad(rows - _LARGEST, (0, width - count)) + _LARGEST)
    places = memory.read(counting(width))
    order = memory.read(counting(width).expand(len(rows), width))

    def has(bit: int) -> Expr:
        return Expr("not_equal", Expr("bitwise_and", places, bit), 0)

    for level in range(1, width.bit_length()):
        for distance in (1 << it for it in reversed(range(level))):
            partners = Expr("bitwise_xor", places, distance).eval()
            theirs = [Expr("gather", it, partners, axes=[1]).eval() for it in (values, order)]
            is_tied = Expr("equal", theirs[0], values)
            is_before = Expr(
                "select", is_tied, Expr("less", theirs[1], order), Expr("less", theirs[0], values)
            )
            takes_later = Expr("bitwise_xor", has(distance), has(1 << level))
            swaps = Expr("bitwise_xor", is_before, takes_later)
            values, order = (
                Expr("select", swaps, *pair).eval()
                for pair in zip(theirs, (values, order), strict=True)
            )
    return memory.new(order)[:, :count]


@on_integers()
def sort(self: Tensor, dim: int, descending: bool, stable: Any = None) -> tuple[Tensor, Tensor]:
    moved = torch.atleast_1d(self).movedim(dim, -1).long()
    if not self.numel():
        return self.clone(), torch.empty_like(self, dtype=torch.int64)
    order = _order((~moved if descending else moved).reshape(-1, moved.size(-1)))
    order = fresh(order.reshape(moved.shape).movedim(-1, dim)).view(self.shape)
    return self.gather(dim, order), order


def _first(x: Tensor, dim: int, keepdim: bool, is_largest: bool) -> tuple[Tensor, Tensor]:
    """The largest or smallest element, and its first place."""
    if not x.ndim:
        return x.clone(), torch.zeros_like(x, dtype=torch.int64)
    best = x.amax(dim, True) if is_largest else x.amin(dim, True)
    place = torch.where(x == best, _places(x, dim), _LARGEST).amin(dim, keepdim)
    return best.view(place.shape), place


def _place_of(x: Tensor, dim: int | None, keepdim: bool, is_largest: bool) -> Tensor:
    if dim is None:
        return _first(x.flatten(), 0, False, is_largest)[1].view([1] * x.ndim * keepdim)
    return _first(x, dim, keepdim, is_largest)[1]


on_integers("max")(lambda self, dim, keepdim: _first(self, dim, keepdim, True))
on_integers("min")(lambda self, dim, keepdim: _first(self, dim, keepdim, False))
on_integers("argmax")(lambda self, dim, keepdim: _place_of(self, dim, keepdim, True))
on_integers("argmin")(lambda self, dim, keepdim: _place_of(self, dim, keepdim, False))


@on_integers()
def topk(self: Tensor, k: int, dim: int, largest: bool, sorted: bool) -> tuple[Tensor, Tensor]:
    if k == 1:
        return _first(self, dim, True, largest)
    values, order = (fresh(it.narrow(dim, 0, k)) for it in sort(self, dim, largest))
    return values, order


def _running(x: Tensor, dim: int, combine: Any) -> tuple[Tensor, Tensor]:
    best = scan(x, dim, combine)
    places = torch.where(x == best, _places(torch.atleast_1d(x), dim), 0).view(x.shape)
    return best, scan(places, dim, torch.maximum)


on_integers("cummax")(lambda self, dim: _running(self, dim, torch.maximum))
on_integers("cummin")(lambda self, dim: _running(self, dim, torch.minimum))


@moves()
def searchsorted(
    sorted_sequence: Tensor, self: Any, out_int32: bool, right: bool, side: Any, sorter: Any
) -> Tensor:
    dtype = torch.result_type(sorted_sequence, self)
    edges = sorted_sequence if sorter is None else sorted_sequence.gather(-1, sorter)
    wanted, count = typed(self, dtype).to(memory.device()), edges.size(-1)
    if side not in (None, "right", "right" if right else "left"):
        raise BadValue(f"searchsorted: side is {side!r}, and right is {right}")
    if edges.ndim > 1 and edges.shape[:-1] != wanted.shape[:-1]:
        raise BadValue(f"searchsorted: {list(edges.shape)} does not fit {list(wanted.shape)}")
    sought = wanted if edges.ndim > 1 else wanted.reshape(-1)
    low = torch.zeros(sought.shape, dtype=torch.int64, device=memory.device())
    high = low + count
    # The steps of PyTorch's own search, which decide the result if the edges hold NaN.
    for _ in range(count.bit_length()):
        middle = (low + high) // 2
        edge = edges.gather(-1, middle.clamp_max(count - 1))
        is_past = edge > sought if right or side == "right" else edge >= sought
        low, high = (
            torch.where(is_past | (low == high), low, middle + 1),
            middle.where(is_past, high),
        )
    return low.view(wanted.shape).to(torch.int32 if out_int32 else torch.int64)


@moves()
def bucketize(self: Any, boundaries: Tensor, out_int32: bool, right: bool) -> Tensor:
    if boundaries.ndim != 1:
        raise BadValue(f"bucketize: the boundaries are {list(boundaries.shape)}; expected a vector")
    return searchsorted(boundaries, self, out_int32, right, None, None)


@moves()
def isin(
    assume_unique: bool,
    invert: bool,
    elements: Any = None,
    element: Any = None,
    test_elements: Any = None,
    test_element: Any = None,
) -> Any:
    x = torch.as_tensor(element, device=memory.device()) if elements is None else elements
    if test_elements is None:
        return x != test_element if invert else x == test_element
    found = (x[..., None] == test_elements.reshape(-1)).any(-1)
    return ~found if invert else found


@on_integers()
def _unique(self: Tensor, sorted: bool, return_inverse: bool) -> Any:
    return _unique2(self, sorted, return_inverse, False)[:2]


@on_integers()
def _unique2(self: Tensor, sorted: bool, return_inverse: bool, return_counts: bool) -> Any:
    ordered = self.flatten().sort().values
    is_first = torch.ones_like(ordered, dtype=torch.bool)
    is_first[1:] = ordered[1:] != ordered[:-1]
    values, none = ordered[is_first], self.new_empty(0, dtype=torch.int64)
    inverse = torch.searchsorted(values, self) if return_inverse or return_counts else none
    return values, inverse, inverse.flatten().bincount() if return_counts else none
