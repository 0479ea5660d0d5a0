"""Interpolation and padding, one dimension at a time from the last, and sampling on a grid."""

import itertools
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...._errors import BadValue
from ..compose import Missing, composes

Taps = tuple[Tensor, Tensor | None]
"""The places that each result reads, as [results, taps], and their weights."""


def _cubic(distance: Tensor, a: float) -> Tensor:
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = ((a * distance - 5 * a) * distance + 8 * a) * distance - 4 * a
    return torch.where(distance < 1, near, far).masked_fill(distance >= 2, 0)


def _triangle(distance: Tensor) -> Tensor:
    return (1 - distance).clamp_min(0)


def _nearest(shift: float, results: Tensor, step: float, size: int, aligned: bool) -> Taps:
    return ((results + shift) * step).long(), None


def _sources(results: Tensor, step: float, aligned: bool) -> Tensor:
    return results * step if aligned else (results + 0.5) * step - 0.5


def _linear(results: Tensor, step: float, size: int, aligned: bool) -> Taps:
    sources = _sources(results, step, aligned).clamp_min(0)
    share = sources - sources.floor()
    return sources.long() + torch.arange(2, device="cpu"), torch.cat([1 - share, share], 1)


def _bicubic(results: Tensor, step: float, size: int, aligned: bool) -> Taps:
    sources, offsets = _sources(results, step, aligned), torch.arange(-1, 3, device="cpu")
    return sources.floor().long() + offsets, _cubic(
        (sources - sources.floor() - offsets).abs(), -0.75
    )


def _antialiased(
    reach: int,
    weigh: Callable[[Tensor], Tensor],
    results: Tensor,
    step: float,
    size: int,
    aligned: bool,
) -> Taps:
    centres, width = (results + 0.5) * step, max(step, 1.0)
    first = (centres - reach * width + 0.5).long().clamp_min(0)
    places = first + torch.arange(2 * math.ceil(reach * width) + 1, device="cpu")
    weights = weigh(((places - centres + 0.5) / width).abs()).masked_fill(places >= size, 0)
    totals = weights.sum(1, keepdim=True)
    return places, weights / totals.masked_fill(totals == 0, 1)


def _resized(
    taps_of: Callable[..., Taps],
    self: Tensor,
    output_size: list[int],
    align_corners: bool = False,
    scales: Any = None,
    scales_d: Any = None,
    scales_h: Any = None,
    scales_w: Any = None,
) -> Tensor:
    if self.ndim != len(output_size) + 2 or min(*self.shape[2:], *output_size) < 1:
        raise BadValue(f"interpolate: {list(self.shape)} cannot be resized to {output_size}")
    x = self
    for back, (count, scale) in enumerate(
        zip(output_size[::-1], [scales or scales_w, scales_h, scales_d], strict=False)
    ):
        dim = self.ndim - 1 - back
        size, results = (
            x.shape[dim],
            torch.arange(count, dtype=torch.float32, device="cpu")[:, None],
        )
        step = (
            (size - 1) / (count - 1 or math.inf)
            if align_corners
            else 1 / scale
            if scale
            else size / count
        )
        places, weights = taps_of(results, step, size, align_corners)
        x = x.index_select(dim, places.clamp(0, size - 1).flatten().to(x.device))
        if weights is not None:
            x = (
                x.unflatten(dim, places.shape)
                * weights.view(*places.shape, *[1] * back).to(x.device)
            ).sum(dim + 1)
    if self.is_floating_point() or not x.is_floating_point():
        return x
    return x.round().clamp(torch.iinfo(self.dtype).min, torch.iinfo(self.dtype).max).to(self.dtype)


_RESIZERS: dict[str, Callable[..., Taps]] = {
    "upsample_nearest1d upsample_nearest2d upsample_nearest3d": partial(_nearest, 0.0),
    "_upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d": partial(
        _nearest, 0.5
    ),
    "upsample_linear1d upsample_bilinear2d upsample_trilinear3d": _linear,
    "upsample_bicubic2d": _bicubic,
    "_upsample_bilinear2d_aa": partial(_antialiased, 1, _triangle),
    "_upsample_bicubic2d_aa": partial(_antialiased, 2, partial(_cubic, a=-0.5)),
}
for names, resizer in _RESIZERS.items():
    composes(names, above=True, integers=True)(partial(_resized, resizer))


def _padded(reflects: bool, self: Tensor, padding: list[int]) -> Tensor:
    for back, (before, after) in enumerate(zip(padding[::2], padding[1::2], strict=True), 1):
        last = self.shape[-back] - 1
        if (reflects and max(before, after) > last) or before + after + last < 0:
            raise BadValue(f"a dimension of {last + 1} cannot be padded by {before} and {after}")
        places = torch.arange(-before, last + 1 + after, device=self.device)
        self = self.index_select(
            -back, last - (last - places.abs()).abs() if reflects else places.clamp(0, last)
        )
    return self


for kind in "reflection", "replication":
    composes(f"{kind}_pad1d {kind}_pad2d {kind}_pad3d", above=True)(
        partial(_padded, kind == "reflection")
    )


def _reflected(distance: Tensor, span: int) -> Tensor:
    rest, turns = distance.fmod(span), (distance.detach() / span).long()
    return torch.where(turns % 2 == 0, rest, span - rest)


def _coordinates(grid: Tensor, size: int, padding_mode: int, aligned: bool) -> Tensor:
    """From -1 to 1 as places. Past the border they go on (0), stop (1) or are reflected (2)."""
    places = (grid + 1) / 2 * (size - 1) if aligned else ((grid + 1) * size - 1) / 2
    if padding_mode == 2:
        start, span = (0, size - 1) if aligned else (-0.5, size)
        places = _reflected((places - start).abs(), span) + start if span else places * 0
    return torch.nn.functional.hardtanh(places, 0, size - 1) if padding_mode else places


@composes(above=True)
def grid_sampler(
    input: Tensor, grid: Tensor, interpolation_mode: int, padding_mode: int, align_corners: bool
) -> Tensor:
    if interpolation_mode == 2:
        raise Missing("in bicubic mode")
    if grid.shape[-1] != input.ndim - 2 or grid.ndim != input.ndim or len(grid) != len(input):
        raise BadValue(
            f"grid_sample: the input is {list(input.shape)}, and the grid is {list(grid.shape)}"
        )
    sides = []
    for size, along in zip(
        input.shape[2:], grid.flatten(1, -2)[:, None].unbind(-1)[::-1], strict=True
    ):
        at = _coordinates(along, size, padding_mode, align_corners)
        low = at.detach().floor()
        taps = (
            [(at.detach().round(), at * 0 + 1)]
            if interpolation_mode
            else [(low, low + 1 - at), (low + 1, at - low)]
        )
        sides.append([(size, place.long(), weight) for place, weight in taps])
    flat, total = input.flatten(2), input.new_zeros(())
    for corner in itertools.product(*sides):
        places: Any = 0
        weights: Any = 1
        for size, place, weight in corner:
            places = places * size + place.clamp(0, size - 1)
            weights = weights * weight.masked_fill((place < 0) | (place >= size), 0)
        total = total + flat.gather(2, places.expand(-1, flat.shape[1], -1)) * weights
    return total.unflatten(2, grid.shape[1:-1])


composes("grid_sampler_2d grid_sampler_3d", above=True)(grid_sampler)
