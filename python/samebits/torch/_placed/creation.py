"""New tensors, and copies to the device, on it and from it."""

import functools
from typing import Any

import torch
from torch import Tensor

from ..._arrays import is_placed
from ..._errors import BadValue, Unsupported
from .._exact import keys
from .._exact.compose import Missing
from .._exact.native import TYPES
from . import memory
from .table import counting, filler, moves, operand

aten = torch.ops.aten
_COMPUTED = TYPES.keys() - {torch.float64}


def _strides(shape: list[int], memory_format: Any) -> tuple[int, ...]:
    return torch.empty(shape, device="meta", memory_format=memory_format).stride()


@moves()
def empty_strided(
    size: list[int], stride: Any, dtype: Any, layout: Any, device: Any, pin_memory: Any
) -> Tensor:
    if device is not None and device.index:
        raise BadValue(f"there is no device {device}; the only one is {memory.device()}")
    return memory.empty(size, stride, dtype or torch.get_default_dtype())


@moves()
def empty(
    size: list[int], dtype: Any, layout: Any, device: Any, pin_memory: Any, memory_format: Any
) -> Tensor:
    return empty_strided(size, _strides(size, memory_format), dtype, layout, device, pin_memory)


@moves()
def resize_(self: Tensor, size: list[int], memory_format: Any) -> Tensor:
    if list(self.shape) == size and memory_format is None:
        return self
    strides, storage, first = (
        _strides(size, memory_format),
        self.untyped_storage(),
        self.storage_offset(),
    )
    if (needed := memory.size_of(size, strides, self.dtype, int(first))) > storage.nbytes():
        # An older PyTorch can still fill an empty `out`, though its aliases then stay behind.
        is_replaced = not (storage.nbytes() or memory.can_resize(storage))
        storage = memory.storage(needed) if is_replaced else memory.resize(storage, needed)
    keys.on_cpu(aten.set_.source_Storage_storage_offset)(self, storage, first, size, strides)
    return self


@moves()
def copy_(self: Tensor, src: Any, non_blocking: bool = False) -> Tensor:
    if self.is_meta:
        return self
    if not isinstance(src, Tensor):
        return fill_(self, src)
    if not is_placed(self):
        return self.copy_(memory.on_host(src))
    src.expand(self.shape)
    if not is_placed(src):
        src = src.to("cpu", self.dtype)
    elif src.dtype != self.dtype and {src.dtype, self.dtype} <= _COMPUTED:
        return memory.write(self, operand(src, self.dtype).eval())  # type: ignore[union-attr]
    elif src.dtype != self.dtype:
        src = memory.on_host(src).to(self.dtype)
    return memory.write(self, memory.bits(src))


@moves()
def _to_copy(
    self: Tensor,
    dtype: Any,
    layout: Any,
    device: Any,
    pin_memory: Any,
    non_blocking: bool,
    memory_format: Any,
) -> Tensor:
    """PyTorch's own would ask for pinned memory."""
    if layout not in (None, torch.strided):
        raise Unsupported(f"a placed tensor cannot be {layout}")
    order = memory_format or torch.preserve_format
    return torch.empty_like(self, dtype=dtype, device=device, memory_format=order).copy_(self)


@moves()
def _local_scalar_dense(self: Tensor) -> Any:
    return memory.on_host(self).item()


@moves()
def fill_(self: Tensor, value: Any) -> Tensor:
    if isinstance(value, Tensor) and value.ndim:
        raise BadValue(f"fill_ takes a scalar, and the value is {list(value.shape)}")
    return memory.write(self, memory.bits(filler(value, self.dtype)))


@moves()
def zero_(self: Tensor) -> Tensor:
    return fill_(self, 0)


@moves()
def _efficientzerotensor(size: Any, dtype: Any, layout: Any, device: Any, pin_memory: Any) -> Any:
    return torch.zeros(size, dtype=dtype, device=device)


@moves()
def arange(start: int, end: int, step: int, out: Tensor) -> Tensor:
    if out.is_floating_point():
        raise Missing
    if float in map(type, (start, end, step)):
        values = torch.arange(start, end, step, dtype=out.dtype, device="cpu")
        return out.resize_(values.shape).copy_(values)
    values = counting(len(torch.arange(start, end, step, device="meta")))
    values = values if (start, step) == (0, 1) else values * step + start
    return out.resize_(values.shape).copy_(values)


@moves()
def eye(n: int, out: Tensor, m: int | None = None) -> Tensor:
    out.resize_(n, n if m is None else m).zero_().diagonal().fill_(1)
    return out


def _triangle_indices(
    make: Any,
    row: int,
    col: int,
    offset: int,
    dtype: Any,
    layout: Any,
    device: Any,
    pin_memory: Any,
) -> Any:
    return make(row, col, offset, dtype=dtype or torch.int64, device="cpu").to(device)


for name in "tril_indices", "triu_indices":
    moves(name)(functools.partial(_triangle_indices, getattr(torch, name)))
