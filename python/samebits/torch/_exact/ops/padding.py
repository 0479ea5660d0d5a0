"""The padding that a mask implies: queries that see nothing, and keys that nothing sees.

Sums start after it, so that it changes no bit. CUDA's kernels find it themselves. For others the
host must read it. Where that would be a wait too many, each sequence is turned until its padding
comes last, and the mask hides that.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .... import _arrays
from ... import _private

_last_read: Callable[[], object] = lambda: None  # noqa: E731
"""It lives until the backward pass that needs it, or the mask itself, has gone."""


def sides(is_hidden: Tensor) -> tuple[Tensor, Tensor]:
    """Of [batch, heads, queries, keys]: true at the padding of queries, and at that of keys."""
    everywhere = is_hidden.all(1)
    return everywhere.all(2), everywhere.all(1)


def for_the_kernels(mask: Tensor, is_hidden: Tensor) -> Any:
    """The two sides, or `None` if the host would have to wait for them again."""

    def read() -> Any:
        global _last_read
        # Most models give one mask to all their layers. Some build one in each.
        if _last_read() is not None:
            return None
        both = torch.cat(sides(is_hidden), 1).cpu()
        _last_read = weakref.ref(both.untyped_storage())
        return both.split(is_hidden.shape[2:], 1)

    if _private.is_transforming() or not _arrays.is_placed(mask) or not is_hidden.numel():
        return sides(is_hidden)
    return _arrays.placed.remembered(mask, is_hidden.shape, read)


class _Reordered(torch.autograd.Function):
    """Rows in another order. Their gradient needs no sum."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, order: Tensor, back: Tensor) -> Tensor:
        ctx.orders = back, order
        return rows.index_select(0, order)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return _Reordered.apply(gradient, *ctx.orders), None, None


class Turn:
    """Moves the padding at the start of each sequence to its end."""

    def __init__(self, padding: Tensor) -> None:
        self._batch, self._length = batch, length = padding.shape
        places = torch.arange(length, device=padding.device)
        first = torch.where(padding, length, places).amin(1, keepdim=True)
        starts = torch.arange(batch, device=padding.device)[:, None] * length
        self._orders = [
            (torch.where(each < length, each, each - length) + starts).flatten()
            for each in (places + first, places + (length - first))
        ]

    def __call__(self, x: Tensor, axis: int, is_back: bool = False) -> Tensor:
        """`x` has the batch first, and the tokens on `axis`."""
        if self._length == 1:
            return x
        moved = x.movedim(axis, 1) if self._batch > 1 else x.movedim(axis, 0)[None]
        orders = self._orders[::-1] if is_back else self._orders
        turned: Tensor = _Reordered.apply(moved.flatten(0, 1), *orders).view(moved.shape)
        return turned.movedim(1, axis) if self._batch > 1 else turned[0].movedim(0, axis)
