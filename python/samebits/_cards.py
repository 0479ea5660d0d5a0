"""PyTorch's CUDA tensors. On their card, our work goes to PyTorch's stream, in PyTorch's memory."""

import functools
import sys
from typing import Any

from . import _native


def _torch() -> Any:
    return sys.modules["torch"]


def stream(card: int) -> int:
    # The public way makes an object, and every call asks.
    return int(_torch()._C._cuda_getCurrentRawStream(card))


def _storage(card: int, size: int) -> Any:
    return _torch().UntypedStorage(size, device=_torch().device("cuda", card))


@functools.cache
def _follow(card: int) -> int:
    _native.follow(card, functools.partial(stream, card), functools.partial(_storage, card))
    return card


def of(tensor: Any) -> int | None:
    """The number of a tensor's card, if that is NVIDIA's."""
    return _follow(tensor.device.index) if tensor.is_cuda and not _torch().version.hip else None


def lend(tensor: Any) -> object:
    """A DLPack capsule. It needs no event, since one stream makes the tensor and reads it."""
    return _torch().utils.dlpack.to_dlpack(tensor)


def adopt(tensor: _native.Tensor, card: int, device: Any) -> Any:
    """A result as an ordinary tensor, for which `record_stream` and graphs' pools work."""
    torch, storage = _torch(), tensor.storage_on(card)
    dtype = getattr(torch, _TYPES.get(tensor.dtype, "uint8"))
    if storage is None:
        return torch.empty(tensor.shape, dtype=dtype, device=device)
    return torch.empty(0, dtype=dtype, device=device).set_(storage, 0, tensor.shape)


_TYPES = {
    "f64": "float64",
    "f32": "float32",
    "bf16": "bfloat16",
    "f16": "float16",
    "i64": "int64",
    "i32": "int32",
    "i16": "int16",
    "i8": "int8",
    "bool": "bool",
}
"""All others are bytes."""
