"""Pools over 1, 2 or 3 dimensions."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...._errors import BadValue
from ..compose import composes
from .windows import Axis, adaptive, counts_of, each_axis, flat_places, gathered, sliding


def _sums(x: Tensor, axes: list[Axis]) -> Tensor:
    return (
        gathered(x.flatten(-len(axes)), flat_places(axes, x.device))
        .sum(-1)
        .unflatten(-1, counts_of(axes))
    )


def _real_taps(axes: list[Axis], like: Tensor) -> Tensor:
    is_real = flat_places(axes, like.device) < math.prod(each.size for each in axes)
    return is_real.sum(-1).view(counts_of(axes))


def _largest(x: Tensor, axes: list[Axis]) -> tuple[Tensor, Tensor]:
    flat, places = x.flatten(-len(axes)), flat_places(axes, x.device)
    # Padding repeats the window's first element, which cannot change the first maximum.
    places = torch.where(places < flat.shape[-1], places, places.amin(-1, keepdim=True))
    taps = gathered(flat.detach(), places).argmax(-1, keepdim=True)
    chosen = places.expand(*flat.shape[:-1], *places.shape).gather(-1, taps).squeeze(-1)
    return flat.gather(-1, chosen).unflatten(-1, counts_of(axes)), chosen.unflatten(
        -1, counts_of(axes)
    )


def _sizes(x: Tensor, rank: int, kernel: Any = (1,), padding: Any = (0,)) -> Any:
    if x.ndim - rank not in (1, 2) or 0 in x.shape[-rank:]:
        raise BadValue(f"a pool over {rank} dimensions cannot take an input of {list(x.shape)}")
    if any(
        2 * pad > taps
        for pad, taps in zip(each_axis(padding, rank), each_axis(kernel, rank), strict=True)
    ):
        raise BadValue(f"the padding {padding} is more than half of the kernel {kernel}")
    return x.shape[-rank:]


def _average(
    rank: int,
    self: Tensor,
    kernel_size: Any,
    stride: Any,
    padding: Any,
    ceil_mode: bool,
    count_include_pad: bool,
    divisor_override: int | None,
) -> Tensor:
    axes = counted = sliding(
        _sizes(self, rank, kernel_size, padding), kernel_size, stride, padding, (1,), ceil_mode
    )
    if count_include_pad:
        pads = each_axis(padding, rank)
        counted = [
            Axis(size + 2 * pad, places + pad)
            for (size, places), pad in zip(axes, pads, strict=True)
        ]
    return _sums(self, axes) / (
        _real_taps(counted, self) if divisor_override is None else divisor_override
    )


def _maximum(
    rank: int,
    self: Tensor,
    kernel_size: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    ceil_mode: bool,
) -> tuple[Tensor, Tensor]:
    sizes = _sizes(self, rank, kernel_size, padding)
    return _largest(self, sliding(sizes, kernel_size, stride, padding, dilation, ceil_mode))


def _adaptive_average(rank: int, self: Tensor, output_size: Any) -> Tensor:
    axes = adaptive(_sizes(self, rank), output_size)
    return _sums(self, axes) / _real_taps(axes, self)


def _adaptive_maximum(rank: int, self: Tensor, output_size: Any) -> tuple[Tensor, Tensor]:
    return _largest(self, adaptive(_sizes(self, rank), output_size))


def _unpool(
    rank: int,
    self: Tensor,
    indices: Tensor,
    output_size: Any,
    stride: Any = None,
    padding: Any = None,
) -> Tensor:
    flat = self.new_zeros(*self.shape[:-rank], math.prod(output_size))
    return flat.scatter(-1, indices.flatten(-rank), self.flatten(-rank)).unflatten(-1, output_size)


for rank in 2, 3:
    composes(f"avg_pool{rank}d", above=True)(partial(_average, rank))
    composes(f"max_pool{rank}d_with_indices", above=True, widens=False)(partial(_maximum, rank))
    composes(f"_adaptive_avg_pool{rank}d", above=True)(partial(_adaptive_average, rank))
    composes(f"adaptive_max_pool{rank}d", above=True, widens=False)(
        partial(_adaptive_maximum, rank)
    )
    composes(f"max_unpool{rank}d", widens=False)(partial(_unpool, rank))


@composes(above=True, widens=False)
def max_pool1d(
    self: Tensor, kernel_size: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool
) -> Tensor:
    return _maximum(1, self, kernel_size, stride, padding, dilation, ceil_mode)[0]
