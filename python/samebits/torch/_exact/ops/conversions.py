"""Changes of type, and tensors of evenly spaced values."""

import math
from typing import Any

import torch
from torch import Tensor

from .... import _functions
from ...._arrays import type_name
from ...._errors import BadValue
from ..compose import HALVES, Missing, composes
from ..keys import by_pytorch
from ..native import primitive

aten = torch.ops.aten
_FLOATS = (torch.float32, *HALVES)
_FP8 = torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz
_UNSIGNED = torch.uint16, torch.uint32, torch.uint64


def _rounded(x: Tensor, dtype: torch.dtype) -> Tensor:
    """`x`, or its values in a type from which PyTorch has only one way to reach `dtype`."""
    if dtype.is_complex:
        raise Missing(f"to {dtype}")
    if (
        x.dtype == dtype
        or dtype == torch.float64
        or not (x.is_floating_point() or dtype.is_floating_point)
    ):
        return x
    if x.dtype in _UNSIGNED or (x.is_floating_point() and x.element_size() == 1):
        return _rounded(by_pytorch(x.double), dtype)
    if dtype in _FP8:
        overflow: Any = "saturate" if dtype == torch.float8_e4m3fn else "nonsaturating"
        wide = x if x.is_floating_point() else x.float()
        codes: Tensor = _functions.cast(wide.detach(), type_name(dtype), overflow=overflow)
        return codes.view(dtype)
    if dtype.is_floating_point and dtype not in _FLOATS:
        raise Missing(f"to {dtype}")
    if x.dtype == torch.float64 and not dtype.is_floating_point:
        if dtype == torch.bool:
            return x
        limits = torch.iinfo(dtype if dtype == torch.int32 else torch.int64)
        greatest = min(limits.max, math.nextafter(2.0**63, 0))
        return by_pytorch(lambda: x.nan_to_num(0.0).clamp(limits.min, greatest).long())
    return primitive("_to_copy")(x, torch.int64 if dtype in _UNSIGNED else dtype)


def _tensor(value: Tensor | float) -> Tensor:
    if isinstance(value, Tensor):
        return value
    return torch.tensor(
        value, dtype=torch.float64 if isinstance(value, float) else None, device="cpu"
    )


@composes(integers=True, widens=False, lays_out=True)
def copy_(self: Tensor, src: Tensor, non_blocking: bool) -> Any:
    return by_pytorch(self.copy_, _rounded(_tensor(src), self.dtype), non_blocking)


@composes(integers=True, widens=False, lays_out=True)
def _to_copy(
    self: Tensor,
    dtype: Any,
    layout: Any,
    device: Any,
    pin_memory: Any,
    non_blocking: bool,
    memory_format: Any,
) -> Any:
    x = _tensor(self)
    y = x if dtype is None or str(device) == "meta" else _rounded(x, dtype)
    stays = (
        device in (None, y.device)
        and memory_format in (None, torch.preserve_format)
        and not pin_memory
    )
    if y is not x and y.dtype == dtype and stays:
        return y
    options = dict(
        dtype=dtype,
        layout=layout,
        device=device,
        pin_memory=pin_memory,
        memory_format=memory_format,
    )
    return by_pytorch(aten._to_copy.default, y, non_blocking=non_blocking, **options)


@composes(widens=False)
def nextafter(self: Tensor, other: Tensor) -> Tensor:
    """Only the bits of its NaN are open."""
    found = by_pytorch(self.nextafter, other)
    return found.masked_fill(found.isnan(), math.nan)


def _filled(out: Tensor, values: Tensor) -> Tensor:
    if out.numel() != values.numel():
        out.resize_(values.shape)
    return out.copy_(values.view(out.shape))


def _steps(start: float, step: float, count: int) -> Tensor:
    """In f64, or in integers if both are."""
    counts: Tensor = by_pytorch(torch.arange, count, device="cpu")
    if all(isinstance(each, int) for each in (start, step)):
        return counts * step + start
    return counts.double() * step + start


def _count(start: float, end: float, step: float) -> float:
    if not step or not math.isfinite(count := (end - start) / step) or count < 0:
        raise BadValue(f"steps of {step} do not lead from {start} to {end}")
    return count


@composes(widens=False)
def arange(end: float, out: Tensor, start: float = 0, step: float = 1) -> Tensor:
    count = math.ceil(_count(start, end, step))
    if out.is_cuda and isinstance(start, int) and isinstance(step, int):
        # A copy from the host would be a wait.
        return _filled(out, by_pytorch(torch.arange, count, device=out.device) * step + start)
    return _filled(out, _steps(start, step, count))


@composes("range", widens=False)
def closed_range(start: float, end: float, out: Tensor, step: float = 1) -> Tensor:
    return _filled(out, _steps(start, step, int(_count(start, end, step)) + 1))


def _spaced(start: float, end: float, steps: int) -> Tensor:
    """Each half counts from its own end, so both ends are exact."""
    if steps < 0:
        raise BadValue(f"steps is {steps}; expected 0 or more")
    start, end = float(start), float(end)
    step, later = (end - start) / max(steps - 1, 1), steps // 2
    return torch.cat([_steps(start, step, steps - later), _steps(end, -step, later).flip(0)])


@composes(integers=True, widens=False)
def linspace(start: float, end: float, steps: int, out: Tensor) -> Tensor:
    return _filled(out, _spaced(start, end, steps))


@composes(integers=True, widens=False)
def logspace(start: float, end: float, steps: int, base: float, out: Tensor) -> Tensor:
    exponents = _spaced(start, end, steps)
    return _filled(out, base ** (exponents if out.dtype == torch.float64 else exponents.float()))
