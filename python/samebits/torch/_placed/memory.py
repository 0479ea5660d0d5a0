"""A placed tensor's storage has an address that leads nowhere, and carries the engine's memory."""

import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from ... import _arrays, _native
from ..._errors import BadValue, Error, Unsupported
from .._exact import keys
from .._exact.native import TYPES

_C: Any = torch._C
T = TypeVar("T")
_ATTRIBUTE, _REMEMBERED = "_samebits_memory", "_samebits_remembered"
_BY_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_BY_NAME = {name: dtype for dtype, name in TYPES.items()}
_set = keys.on_cpu(torch.ops.aten.set_.source_Storage_storage_offset)
_reserving, _next_address = threading.Lock(), 1 << 56

backend: Any = None
"""The engine's device, once ours has been added to PyTorch."""


def device() -> torch.device:
    return torch.device(_arrays.PLACED, 0)


def storage(size: int) -> torch.UntypedStorage:
    """PyTorch and its libraries find ties and overlaps by address, so none is used twice."""
    global _next_address
    with _reserving:
        address, _next_address = _next_address, _next_address + (size | 63) + 1
    made: torch.UntypedStorage = _C._construct_storage_from_data_pointer(
        address if size else 0, device(), size
    )
    setattr(made, _ATTRIBUTE, _native.Memory(backend, size))
    return made


def can_resize(storage: torch.UntypedStorage) -> bool:
    return hasattr(storage, "_swap_data_ptr_")


def resize(old: Any, size: int) -> Any:
    """In place, so that every view of the storage follows, even of an empty one."""
    if not can_resize(old):
        raise Unsupported(f"with PyTorch {torch.__version__}, placed memory cannot be resized")
    resized, kept = storage(size), min(size, old.nbytes())
    window = "u8", [kept], [1], 0
    if kept:
        getattr(resized, _ATTRIBUTE).write(window, getattr(old, _ATTRIBUTE).read(window))
    # PyTorch swaps only with an empty storage.
    old._swap_data_ptr_(storage(0))
    old._swap_data_ptr_(resized)
    vars(old).pop(_REMEMBERED, None)
    setattr(old, _ATTRIBUTE, getattr(resized, _ATTRIBUTE))
    return old


def size_of(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, first: int) -> int:
    """The bytes up to the last element."""
    if len(shape) != len(strides) or min([*shape, *strides], default=0) < 0:
        raise BadValue(f"no tensor has the shape {list(shape)} and the strides {list(strides)}")
    last = sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))
    return 0 if 0 in shape else (first + last + 1) * dtype.itemsize


def empty(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Tensor:
    if dtype.is_complex:
        raise Unsupported(f"a tensor of {dtype} cannot be placed")
    tensor: Tensor = _C._acc.create_empty_tensor((0,), dtype)
    _set(tensor, storage(size_of(shape, strides, dtype, 0)), 0, shape, strides)
    return tensor


def _located(tensor: Tensor, name: str) -> tuple[_native.Memory, Any]:
    memory = getattr(tensor.untyped_storage(), _ATTRIBUTE, None)
    if memory is None and not tensor.numel():
        memory = _native.Memory(backend, 0)
    if memory is None or tensor.is_neg():
        raise Error("this placed tensor has no memory that samebits can read")
    return memory, (name, tensor.shape, tensor.stride(), tensor.storage_offset())


def name_of(dtype: torch.dtype) -> str:
    if dtype not in TYPES:
        raise Unsupported(f"placed tensors of {dtype} can only be moved and converted")
    return TYPES[dtype]


def bits_type(dtype: torch.dtype) -> torch.dtype:
    """An integer type that holds its bits, on which the engine has arithmetic."""
    return dtype if dtype == torch.bool else _BY_SIZE[dtype.itemsize]


def read(tensor: Tensor, name: str | None = None) -> _native.Tensor:
    """Its present values, or its bits as the engine's type of this name. A host tensor is sent."""
    name = name or name_of(tensor.dtype)
    if tensor.is_cpu:
        lent = tensor.detach().resolve_neg().view(_BY_NAME[name])
        sent: _native.Tensor = backend.take(_arrays.capsule(lent)[0], name)
        return sent
    memory, window = _located(tensor, name)
    return memory.read(window)


def bits(tensor: Tensor) -> _native.Tensor:
    return read(tensor, TYPES[bits_type(tensor.dtype)])


def write(tensor: Tensor, values: _native.Tensor) -> Tensor:
    """Copies bits, which are broadcast."""
    if tensor.is_cpu:
        return tensor.copy_(new(values, tensor.dtype))
    memory, window = _located(tensor, TYPES[bits_type(tensor.dtype)])
    memory.write(window, values)
    vars(tensor.untyped_storage()).pop(_REMEMBERED, None)
    return tensor


def remembered(tensor: Tensor, question: Hashable, answer: Callable[[], T]) -> T:
    """What follows from a tensor's values, worked out once until it is written to."""
    view = tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()
    key, known = (question, view), vars(tensor.untyped_storage())
    if (last := known.get(_REMEMBERED)) is None or last[0] != key:
        last = known[_REMEMBERED] = key, answer()
    found: T = last[1]
    return found


def new(values: _native.Tensor | _native.Expr, dtype: torch.dtype | None = None) -> Tensor:
    """It has their order in memory. `dtype` gives their bits another type. FP8 comes as bytes."""
    values = values.eval() if isinstance(values, _native.Expr) else values
    dtype = dtype or _BY_NAME.get(values.dtype, torch.uint8)
    return write(empty(values.shape, values.dense_strides, dtype), values)


def on_host(tensor: Tensor) -> Tensor:
    """A copy, for which the host waits."""
    if not tensor.numel():
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    capsule = bits(tensor).export(None, False).__dlpack__()
    return torch.utils.dlpack.from_dlpack(capsule).view(tensor.dtype)
