"""Writes at indices. Where one repeats, its values are added in order, or the last wins."""

import math
from typing import Any

import torch
from torch import Tensor

from ...._arrays import is_placed, is_queued
from ...._errors import BadValue
from ..compose import composes
from ..keys import by_pytorch
from ..native import primitive
from .reductions import Combine
from .sorting import order_of

aten = torch.ops.aten
_REDUCTIONS: dict[str, tuple[Combine, float]] = {
    "sum": (torch.add, 0),
    "mean": (torch.add, 0),
    "prod": (torch.mul, 1),
    "amax": (torch.maximum, -math.inf),
    "amin": (torch.minimum, math.inf),
}


def _places(shape: Any, like: Tensor) -> Tensor:
    return torch.arange(math.prod(shape), device=like.device).view(tuple(shape))


def _check_types(op: str, target: Tensor, source: Tensor) -> None:
    if target.dtype != source.dtype:
        raise BadValue(f"{op}: the tensor is {target.dtype}, and the values are {source.dtype}")


def _combined_at(rows: Tensor, places: Tensor, values: Tensor, combine: Combine) -> Tensor:
    """Each round takes the next value of every place."""
    order, rows = order_of(places, 0), rows.clone()
    turns = _places(places.shape, places) - torch.searchsorted(places[order], places[order])
    for taken in order[order_of(turns, 0)].split(turns.bincount().tolist()):
        at = places[taken]
        by_pytorch(rows.index_put_, (at,), combine(rows[at], values[taken]))
    return rows


def added_at(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    """`index_add`, for `x` that may repeat its elements."""
    if x.dtype == torch.float64:
        return _combined_at(x.movedim(dim, 0), index, source.movedim(dim, 0), torch.add).movedim(
            0, dim
        )
    return primitive("samebits::scatter_add")(x, dim, index, source, is_queued(x))


def _may_race(target: Tensor) -> bool:
    """On our own device, writes take their turns."""
    return not is_placed(target)


def _last_wins(places: Tensor, count: int, values: Tensor) -> Tensor:
    """Gives all writes to one place the same value, so that their order cannot matter."""
    turns = _places(places.shape, places)
    last = places.new_empty(count).scatter_reduce_(0, places, turns, "amax", include_self=False)[
        places
    ]
    return values if not is_queued(last) and torch.equal(last, turns) else values[last]


@composes(integers=True, widens=False)
def _index_put_impl_(
    self: Tensor, indices: Any, values: Tensor, accumulate: bool, unsafe: bool
) -> Any:
    is_mask = [it is not None and it.dtype in (torch.bool, torch.uint8) for it in indices]
    is_summed = accumulate and self.is_floating_point()
    has_repeats = not all(it or each is None for it, each in zip(is_mask, indices, strict=True))
    if is_summed or (has_repeats and not accumulate and _may_race(self)):
        depth = sum(each.ndim if it else 1 for it, each in zip(is_mask, indices, strict=True))
        count, rest = math.prod(self.shape[:depth]), self.shape[depth:]
        places = aten.index(_places(self.shape[:depth], self), indices)
        shape = (*places.shape, *rest)
        rows = values.to(self.device).expand(shape).reshape(places.numel(), math.prod(rest))
        if is_summed:
            _check_types("index_put", self, values)
            sums = added_at(self.reshape(count, math.prod(rest)), 0, places.flatten(), rows)
            return self.copy_(sums.reshape(self.shape))
        values = _last_wins(places.flatten(), count, rows).reshape(shape)
    return by_pytorch(aten._index_put_impl_, self, indices, values, accumulate, unsafe)


@composes(integers=True, widens=False)
def put_(self: Tensor, index: Tensor, source: Tensor, accumulate: bool) -> Tensor:
    if index.numel() != source.numel():
        raise BadValue(f"put: there are {index.numel()} indices and {source.numel()} values")
    flat = self.flatten().index_put((index.flatten(),), source.flatten(), accumulate)
    return self.copy_(flat.view(self.shape))


def _slices(
    op: str, x: Tensor, dim: int, index: Tensor, source: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The three with at least one dimension, checked."""
    _check_types(op, x, source)
    x, index, source = torch.atleast_1d(x, index, source)
    expected = list(x.shape)
    expected[dim] = index.numel()
    if index.ndim > 1 or list(source.shape) != expected:
        raise BadValue(f"{op}: the source is {list(source.shape)}, and the indices name {expected}")
    return x, index, source


@composes(integers=True, widens=False)
def index_copy_(self: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    x, index, source = _slices("index_copy", self, dim, index, source)
    if _may_race(x):
        source = _last_wins(index, x.shape[dim], source.movedim(dim, 0)).movedim(0, dim)
    by_pytorch(x.index_copy_, dim, index, source)
    return self


@composes(widens=False)
def index_add(self: Tensor, dim: int, index: Tensor, source: Tensor, alpha: float) -> Tensor:
    x, index, source = _slices("index_add", self, dim, index, source)
    return added_at(x, dim, index, source if alpha == 1 else source * alpha).view(self.shape)


@composes(widens=False)
def index_reduce(
    self: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, include_self: bool
) -> Tensor:
    x, index, source = _slices("index_reduce", self, dim, index, source)
    each = index.long().view(-1, *[1] * (~dim % x.ndim)).expand(source.shape)
    return x.scatter_reduce(dim, each, source, reduce, include_self=include_self).view(self.shape)


def _elements(op: str, x: Tensor, dim: int, index: Tensor, src: Tensor) -> tuple[Tensor, Tensor]:
    """The flat places that a scatter writes to, and its values."""
    _check_types(op, x, src)
    index, src = torch.atleast_1d(index, src)
    if index.numel() == 0:
        return index.flatten().long(), src.new_empty(0)
    if index.ndim != src.ndim or any(a > b for a, b in zip(index.shape, src.shape, strict=True)):
        raise BadValue(
            f"{op}: the indices are {list(index.shape)}, and the source is {list(src.shape)}"
        )
    return _places(x.shape, x).gather(dim, index).flatten(), src[
        tuple(map(slice, index.shape))
    ].flatten()


@composes(widens=False)
def scatter_add(self: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    others = [
        [it.shape[axis] for axis in range(it.ndim) if axis != dim % max(it.ndim, 1)]
        for it in (self, index)
    ]
    is_whole = self.ndim == index.ndim > 0 and others[0] == others[1] and index.shape == src.shape
    if is_whole and self.dtype == src.dtype != torch.float64:
        return added_at(self, dim, index, src)
    return added_at(self.flatten(), 0, *_elements("scatter_add", self, dim, index, src)).view(
        self.shape
    )


@composes()
def scatter_reduce(
    self: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, include_self: bool
) -> Tensor:
    if reduce not in _REDUCTIONS:
        raise BadValue(f"reduce is {reduce!r}; expected one of {', '.join(_REDUCTIONS)}")
    (places, values), (combine, identity) = (
        _elements("scatter_reduce", self, dim, index, src),
        _REDUCTIONS[reduce],
    )
    flat = self.flatten() if include_self else self.flatten().index_fill(0, places, identity)
    flat = (
        added_at(flat, 0, places, values)
        if combine is torch.add
        else _combined_at(flat, places, values, combine)
    )
    if reduce == "mean":
        flat = flat / (places.bincount(minlength=len(flat)) + include_self).clamp_min(1)
    return flat.view(self.shape)


@composes(integers=True, widens=False)
def scatter_(
    self: Tensor, dim: int, index: Tensor, src: Any = None, value: Any = None, reduce: Any = None
) -> Any:
    if reduce is not None:
        source = self.new_full(index.shape, value) if src is None else src
        return self.scatter_reduce_(
            dim, index, source, {"add": "sum", "multiply": "prod"}.get(reduce, reduce)
        )
    if src is not None and index.numel() > 1 and _may_race(self):
        places, values = _elements("scatter", self, dim, index, src)
        src = _last_wins(places, self.numel(), values).view(index.shape)
    return by_pytorch(self.scatter_, dim, index, value if src is None else src)


@composes(widens=False)
def embedding_dense_backward(
    grad_output: Tensor,
    indices: Tensor,
    num_weights: int,
    padding_idx: int,
    scale_grad_by_freq: bool,
) -> Tensor:
    tokens, width = indices.flatten().long(), grad_output.shape[-1]
    rows = grad_output.reshape(len(tokens), width)
    if scale_grad_by_freq:
        rows = rows / tokens.bincount()[tokens, None]
    sums = added_at(rows.new_zeros(()).expand(num_weights, width), 0, tokens, rows)
    if padding_idx >= 0:
        sums[padding_idx] = 0
    return sums


@composes(widens=False)
def embedding_renorm_(self: Tensor, indices: Tensor, max_norm: float, norm_type: float) -> Tensor:
    tokens = indices.flatten().long()
    return self.index_put_((tokens,), self[tokens].renorm(norm_type, 0, max_norm))


@composes(above=True)
def embedding_bag(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool,
    mode: int,
    sparse: bool,
    per_sample_weights: Tensor | None,
    include_last_offset: bool,
    padding_idx: int | None = None,
) -> tuple[Tensor, ...]:
    count, tokens = len(offsets) - include_last_offset, indices.long()
    bags = torch.searchsorted(offsets.long(), _places(tokens.shape, tokens), right=True) - 1
    rows = torch.embedding(weight, tokens, -1, scale_grad_by_freq, sparse)
    if per_sample_weights is not None:
        rows = rows * per_sample_weights[:, None]
    is_used = (bags < count) & (
        tokens != (-1 if padding_idx is None else padding_idx % len(weight))
    )
    bags, rows, reduce = bags[is_used], rows[is_used], ("sum", "mean", "amax")[mode]
    empty, each = rows.new_zeros(count, weight.shape[1]), bags[:, None].expand(rows.shape)
    sizes = bags.bincount(minlength=count)
    return empty.scatter_reduce(0, each, rows, reduce, include_self=False), bags, sizes, sizes


@composes(widens=False)
def unfold_backward(
    grad_in: Tensor, input_sizes: list[int], dim: int, size: int, step: int
) -> Tensor:
    if not input_sizes:
        return grad_in.sum()
    dim %= len(input_sizes)
    places = _places([input_sizes[dim]], grad_in).unfold(0, size, step).flatten()
    return added_at(
        grad_in.new_zeros(input_sizes),
        dim,
        places,
        grad_in.movedim(-1, dim + 1).flatten(dim, dim + 1),
    )
