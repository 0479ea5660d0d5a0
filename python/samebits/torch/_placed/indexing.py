"""Reads and writes at indices. One that is out of range is the error of the next read."""

import math
from typing import Any

import torch
from torch import Tensor

from ..._errors import BadValue
from ..._native import Expr
from .._exact.compose import Missing
from . import memory
from .table import axis_of, counting, fresh, moves, on_integers, typed


def _indices(index: Tensor) -> Any:
    if index.dtype not in (torch.int64, torch.int32):
        raise IndexError(f"indices must be int64 or int32, and these are {index.dtype}")
    return memory.read(index)


def _gathered(x: Tensor, axis: int, index: Tensor) -> Tensor:
    return memory.new(Expr("gather", memory.bits(x), _indices(index), axes=[axis]), x.dtype)


def _scattered(x: Tensor, axis: int, index: Tensor, source: Tensor, adds: bool = False) -> Tensor:
    """In place. Of several writes to one element, the last wins."""
    if source.dtype != x.dtype:
        raise BadValue(f"the tensor is {x.dtype}, and the values are {source.dtype}")
    if adds and x.is_floating_point():
        raise Missing
    if adds and x.dtype == torch.bool:
        return x.copy_(_scattered(x.int(), axis, index, source.int(), True))
    operands = memory.bits(x), _indices(index), memory.bits(source)
    return memory.write(
        x, Expr("scatter_add" if adds else "scatter", *operands, axes=[axis]).eval()
    )


def _vector(index: Tensor) -> Tensor:
    if index.ndim > 1:
        raise IndexError(f"the indices are {list(index.shape)}; expected a vector")
    return index.reshape(-1)


@moves()
def index_select(self: Tensor, dim: int, index: Tensor) -> Tensor:
    found = _gathered(torch.atleast_1d(self), axis_of(self, dim), _vector(index))
    return found if self.ndim else found.view(())


def _corner(x: Tensor, index: Tensor, spared: int | None = None) -> Tensor:
    """As much of `x` as the indices span, and all of one axis."""
    x, shape = torch.atleast_1d(x), torch.atleast_1d(index).shape
    if len(shape) != x.ndim or any(n > x.size(at) for at, n in enumerate(shape) if at != spared):
        raise BadValue(f"indices of {list(shape)} do not fit a tensor of {list(x.shape)}")
    return x[tuple(slice(None if at == spared else n) for at, n in enumerate(shape))]


@moves()
def gather(self: Tensor, dim: int, index: Tensor, sparse_grad: bool) -> Tensor:
    if not index.numel():
        return self.new_empty(index.shape)
    axis = axis_of(self, dim)
    return _gathered(_corner(self, index, axis), axis, torch.atleast_1d(index)).view(index.shape)


def _scatter(x: Tensor, dim: int, index: Tensor, source: Tensor, adds: bool) -> Tensor:
    if index.numel():
        axis = axis_of(x, dim)
        _scattered(_corner(x, index, axis), axis, torch.atleast_1d(index), source, adds)
    return x


@moves()
def scatter_(self: Tensor, dim: int, index: Tensor, src: Any = None, value: Any = None) -> Tensor:
    source = typed(value, self.dtype) if src is None or not index.numel() else _corner(src, index)
    return _scatter(self, dim, index, source, False)


@on_integers()
def scatter_add_(self: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    return _scatter(self, dim, index, _corner(src, index) if index.numel() else src, True)


def _write_slices(x: Tensor, dim: int, index: Tensor, source: Tensor, adds: bool = False) -> Tensor:
    _scattered(torch.atleast_1d(x), axis_of(x, dim), _vector(index), source, adds)
    return x


@moves()
def index_copy_(self: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return _write_slices(self, dim, index, source)


@on_integers()
def index_add_(self: Tensor, dim: int, index: Tensor, source: Tensor, alpha: int) -> Tensor:
    if torch.atleast_1d(source).size(dim) != index.numel():
        raise BadValue(f"index_add: {index.numel()} indices do not fit {list(source.shape)}")
    return _write_slices(self, dim, index, source if alpha == 1 else source * alpha, True)


def _from_front(index: Tensor, length: int) -> Tensor:
    return torch.where(index < 0, index + length, index)


@moves()
def index_fill_(self: Tensor, dim: int, index: Tensor, value: Any) -> Tensor:
    index = _from_front(index, torch.atleast_1d(self).size(dim))
    return _write_slices(self, dim, index, typed(value, self.dtype))


@moves()
def take(self: Tensor, index: Tensor) -> Tensor:
    places = _from_front(index, self.numel()).flatten()
    return _gathered(self.reshape(-1), 0, places).view(index.shape)


def _owners(counts: Tensor, total: int | None = None) -> Tensor:
    """Each place of a vector, as often as it says. The host waits for `total` if it lacks that."""
    ends = counts.cumsum(0)
    total = (int(ends[-1]) if len(ends) else 0) if total is None else total
    return torch.searchsorted(ends, counting(total), right=True)


@on_integers()
def repeat_interleave(repeats: Tensor, output_size: int | None) -> Tensor:
    if output_size is None and (repeats < 0).any():
        raise BadValue("repeats can not be negative")
    return _owners(repeats, output_size).to(repeats.dtype)


@moves()
def nonzero(self: Tensor) -> Tensor:
    places = _owners(self.bool().flatten())
    found = places.new_empty(len(places), self.ndim)
    for axis in reversed(range(self.ndim if len(places) else 0)):
        outer = places // self.size(axis) if axis else 0
        found[:, axis], places = places - outer * self.size(axis), outer  # type: ignore[assignment]
    return found


@moves()
def nonzero_static(self: Tensor, size: int, fill_value: int) -> Tensor:
    found, first = (
        self.new_full((size, self.ndim), fill_value, dtype=torch.int64),
        nonzero(self)[:size],
    )
    found[: len(first)] = first
    return found


def _as_mask(mask: Tensor, shape: Any) -> Tensor:
    if mask.dtype != torch.bool:
        raise BadValue(f"the mask is {mask.dtype}; expected torch.bool")
    return mask.expand(shape)


@moves()
def masked_select(self: Tensor, mask: Tensor) -> Tensor:
    shape = torch.broadcast_shapes(self.shape, mask.shape)
    return _gathered(self.expand(shape).reshape(-1), 0, _owners(_as_mask(mask, shape).flatten()))


@moves()
def masked_scatter_(self: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    places = _owners(_as_mask(mask, self.shape).flatten())
    if source.numel() < len(places):
        raise BadValue(f"masked_scatter: {source.numel()} values for {len(places)} places")
    flat = _scattered(fresh(self).view(-1), 0, places, source.flatten()[: len(places)])
    return self.copy_(flat.view(self.shape))


class _Rows:
    """Advanced indexing, as rows of a tensor whose indexed axes have been joined in front."""

    def __init__(self, x: Tensor, indices: list[Tensor | None]) -> None:
        columns: list[Tensor | None] = []
        for each in indices:
            if each is None or each.dtype not in (torch.bool, torch.uint8):
                columns.append(each)
            elif each.shape == x.shape[len(columns) :][: each.ndim]:
                columns += each.nonzero().unbind(1)
            else:
                raise IndexError(f"a mask of {list(each.shape)} does not fit {list(x.shape)}")
        if len(columns) > x.ndim:
            raise IndexError(f"too many indices for tensor of dimension {x.ndim}")
        used = {axis: each for axis, each in enumerate(columns) if each is not None}
        places: Any = 0
        for axis, each in used.items():
            _indices(each[:0] if each.ndim else each)
            own, length = _from_front(each.to(x.device).long(), x.size(axis)), x.size(axis)
            is_inside = (own >= 0) & (own < length) & (places >= 0)
            places = (
                torch.where(is_inside, places * length + own, -1) if used.keys() - {axis} else own
            )
        axes = list(used)
        self.moved = x.movedim(axes, list(range(len(axes))))
        rest = self.moved.shape[len(axes) :]
        self.rows = self.moved.reshape(math.prod(self.moved.shape[: len(axes)]), *rest)
        self.places, self.shape = places.reshape(-1), (*places.shape, *rest)
        # The indices' dimensions take the place of the axes, if those are neighbours.
        first = axes[0] if axes[-1] - axes[0] < len(axes) else 0
        self.front, self.final = (list(range(at, at + places.ndim)) for at in (0, first))


@moves()
def index(self: Tensor, indices: list[Tensor | None]) -> Tensor:
    it = _Rows(self.to(memory.device()), indices)
    return fresh(_gathered(it.rows, 0, it.places).view(it.shape).movedim(it.front, it.final))


@moves()
def _index_put_impl_(
    self: Tensor, indices: list[Any], values: Tensor, accumulate: bool, unsafe: bool
) -> Tensor:
    mask = indices[0] if len(indices) == 1 and indices[0].dtype == torch.bool else None
    is_fill = values.numel() == 1 and values.dtype == self.dtype and not accumulate
    if is_fill and mask is not None and mask.shape == self.shape[: mask.ndim]:
        return self.masked_fill_(mask[(..., *[None] * (self.ndim - mask.ndim))], values.view(()))
    placed = self.to(memory.device())
    it = _Rows(placed, indices)
    shape = torch.empty(it.shape, device="meta").movedim(it.front, it.final).shape
    source = values.expand(shape).movedim(it.final, it.front)
    source = source.reshape(len(it.places), *it.rows.shape[1:])
    it.moved.copy_(
        _scattered(fresh(it.rows), 0, it.places, source, accumulate).view(it.moved.shape)
    )
    return self if placed is self else self.copy_(placed)
