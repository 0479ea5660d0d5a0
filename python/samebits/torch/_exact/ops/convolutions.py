"""A convolution is a matrix product with the input's windows, over channels and then taps."""

import math
from typing import Any

import torch
from torch import Tensor

from ...._errors import BadValue
from ..compose import composes, widened
from .products import wide_bmm
from .windows import counts_of, each_axis, flat_places, gathered, sliding, spread


class _Convolution:
    """The three products of one that is not transposed, each in f32."""

    def __init__(
        self, shape: Any, weight: Tensor, stride: Any, padding: Any, dilation: Any, groups: int
    ) -> None:
        self._shape, self._weight_shape, self._groups = shape, weight.shape, groups
        axes = sliding(shape[2:], weight.shape[2:], stride, padding, dilation)
        self.counts, self._places = counts_of(axes), flat_places(axes, weight.device).T
        self._weight = weight.flatten(1).unflatten(0, (groups, -1))

    def _columns(self, x: Tensor) -> Tensor:
        """[groups, channels · taps, batch · windows]"""
        windows = gathered(x.flatten(2), self._places).permute(1, 2, 0, 3)
        return windows.reshape(self._groups, self._weight.shape[2], len(x) * self._places.shape[1])

    def _rows(self, y: Tensor) -> Tensor:
        return y.transpose(0, 1).flatten(1).unflatten(0, (self._groups, -1))

    def output(self, x: Tensor) -> Tensor:
        sums = wide_bmm(self._weight, self._columns(x))
        return sums.view(self._weight_shape[0], len(x), *self.counts).transpose(0, 1)

    def input(self, y: Tensor) -> Tensor:
        (batch, channels, *sizes), (taps, windows) = self._shape, self._places.shape
        columns = wide_bmm(self._weight.mT, self._rows(y)).view(channels, taps, batch, windows)
        return spread(
            columns.permute(2, 0, 1, 3).flatten(2), self._places, math.prod(sizes)
        ).unflatten(2, sizes)

    def weight(self, x: Tensor, y: Tensor) -> Tensor:
        return wide_bmm(self._rows(y), self._columns(x).mT).view(self._weight_shape)


@composes(widens=False)
def convolution(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Any,
    padding: Any,
    dilation: Any,
    transposed: bool,
    output_padding: Any,
    groups: int,
) -> Tensor:
    if input.dtype != weight.dtype:
        raise BadValue(f"convolution: the input is {input.dtype}, and the weight is {weight.dtype}")
    rank, channels = weight.ndim - 2, [weight.shape[1] * groups, len(weight)]
    taken, made = reversed(channels) if transposed else channels
    if (
        input.ndim != weight.ndim
        or input.shape[1] != taken
        or len(weight) % groups
        or (bias is not None and bias.shape != (made,))
    ):
        shapes = [None if each is None else list(each.shape) for each in (input, weight, bias)]
        raise BadValue(
            f"convolution: an input, weight and bias of {shapes} do not fit {groups} groups"
        )
    if transposed:
        options = [each_axis(each, rank) for each in (stride, padding, dilation, output_padding)]
        axes = zip(input.shape[2:], weight.shape[2:], *options, strict=True)
        sizes = [
            (size - 1) * step - 2 * pad + gap * (taps - 1) + more + 1
            for size, taps, step, pad, gap, more in axes
        ]
        plain = _Convolution((len(input), made, *sizes), weight, stride, padding, dilation, groups)
        sums = plain.input(_grown(input, plain.counts))
    else:
        sums = _Convolution(input.shape, weight, stride, padding, dilation, groups).output(input)
    return (sums if bias is None else sums + widened(bias).view(-1, *[1] * rank)).to(input.dtype)


def _grown(x: Tensor, sizes: Any) -> Tensor:
    """Padded or cut at the far ends. A large `output_padding` makes room for more windows."""
    growth = [new - old for old, new in zip(x.shape[2:], sizes, strict=True)]
    return (
        torch.constant_pad_nd(x, [it for more in reversed(growth) for it in (0, more)])
        if any(growth)
        else x
    )


@composes(widens=False)
def convolution_backward(
    grad_output: Tensor,
    input: Tensor,
    weight: Tensor,
    bias_sizes: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    transposed: bool,
    output_padding: Any,
    groups: int,
    output_mask: list[bool],
) -> tuple[Tensor | None, ...]:
    x, y = (grad_output, input) if transposed else (input, grad_output)
    plain = _Convolution(x.shape, weight, stride, padding, dilation, groups)
    dx = dw = db = None
    if output_mask[0]:
        dx = (_grown(plain.output(x), y.shape[2:]) if transposed else plain.input(y)).to(
            input.dtype
        )
    if output_mask[1]:
        dw = plain.weight(x, _grown(y, plain.counts)).to(weight.dtype)
    if output_mask[2]:
        db = grad_output.sum([0, *range(2, input.ndim)])
    return dx, dw, db


@composes(above=True, widens=False)
def im2col(self: Tensor, kernel_size: Any, dilation: Any, padding: Any, stride: Any) -> Tensor:
    places = flat_places(
        sliding(self.shape[-2:], kernel_size, stride, padding, dilation), self.device
    )
    return gathered(self.flatten(-2), places.T).flatten(-3, -2)


@composes(above=True)
def col2im(
    self: Tensor, output_size: Any, kernel_size: Any, dilation: Any, padding: Any, stride: Any
) -> Tensor:
    places = flat_places(
        sliding(output_size, kernel_size, stride, padding, dilation), self.device
    ).T
    values = self.unflatten(-2, (-1, len(places))).flatten(-2)
    return spread(values, places, math.prod(output_size)).unflatten(-1, output_size)
