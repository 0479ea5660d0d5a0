"""Which elements each window of a convolution or a pool reads."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...._errors import BadValue


class Axis(NamedTuple):
    """The windows along one dimension."""

    size: int
    places: Tensor
    """[windows, taps]. Those outside 0 to `size` are padding."""


def each_axis(values: Sequence[int], rank: int) -> list[int]:
    return list(values) * rank if len(values) == 1 else list(values)


def sliding(
    sizes: Sequence[int],
    kernel: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int] = (1,),
    ceil_mode: bool = False,
) -> list[Axis]:
    options = [
        each_axis(each, len(sizes)) for each in (kernel, stride or kernel, padding, dilation)
    ]
    axes = []
    for size, taps, step, pad, gap in zip(sizes, *options, strict=True):
        room = size + 2 * pad - gap * (taps - 1) - 1 + (step - 1) * ceil_mode
        if min(taps, step, gap) < 1 or min(pad, room) < 0:
            raise BadValue(
                f"a kernel of {taps} with stride {step}, padding {pad} and dilation {gap} "
                f"does not fit {size} elements"
            )
        count = room // step + 1
        count -= ceil_mode and (count - 1) * step >= size + pad
        starts, offsets = torch.arange(count, device="cpu"), torch.arange(taps, device="cpu")
        axes.append(Axis(size, starts[:, None] * step - pad + offsets * gap))
    return axes


def adaptive(sizes: Sequence[int], counts: Sequence[int]) -> list[Axis]:
    axes = []
    for size, count in zip(sizes, counts, strict=True):
        windows = torch.arange(count, device="cpu")[:, None]
        starts, ends = windows * size // max(count, 1), -(-(windows + 1) * size // max(count, 1))
        places = starts + torch.arange(int((ends - starts).max()) if count else 1, device="cpu")
        axes.append(Axis(size, places.masked_fill(places >= ends, size)))
    return axes


def counts_of(axes: list[Axis]) -> list[int]:
    return [len(each.places) for each in axes]


def flat_places(axes: list[Axis], device: torch.device) -> Tensor:
    """[windows, taps], into the flattened dimensions. Padding is the place after their last."""
    flat, is_real = (
        torch.zeros(1, 1, dtype=torch.int64, device="cpu"),
        torch.ones(1, 1, dtype=torch.bool, device="cpu"),
    )
    for size, places in axes:
        flat = (flat[:, None, :, None] * size + places[:, None]).flatten(2).flatten(0, 1)
        is_inside = (places >= 0) & (places < size)
        is_real = (is_real[:, None, :, None] & is_inside[:, None]).flatten(2).flatten(0, 1)
    return flat.masked_fill(~is_real, math.prod(each.size for each in axes)).to(device)


def gathered(x: Tensor, places: Tensor) -> Tensor:
    """Along the last dimension, with 0 for padding."""
    padded = torch.constant_pad_nd(x, (0, 1))
    return padded.index_select(-1, places.flatten()).view(*x.shape[:-1], *places.shape)


def spread(values: Tensor, places: Tensor, size: int) -> Tensor:
    """The opposite: each element of the last dimension is added at its place."""
    sums = values.new_zeros(*values.shape[:-1], size + 1).index_add(-1, places.flatten(), values)
    return sums[..., :size]
