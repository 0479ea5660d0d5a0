"""Tells whether a weight's memory has been written to.

A version counter misses writes through `.data`, NumPy and DLPack. But PyTorch can mark its own
memory as copy-on-write, and takes the mark off before it hands out an address to write to, by any
route. With no other owner, that copies nothing. Memory of a file, of NumPy or of several processes
has no mark, so it is read and hashed.

The mark misses a write to a bare address that was handed out before. So only a step of decoding
relies on it, since that would otherwise spend most of its time on the hash.
"""

import ctypes
import functools
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from .. import _native
from .._arrays import Call
from . import _private

T = TypeVar("T")
_C: Any = torch._C
_ATTRIBUTE = "_samebits_watch"
"""On the storage, so that tied weights share one, and what it keeps goes when they do."""
_SAMPLES = 16
_PIECE_BYTES = 1 << 30
"""Within the limit of a dimension."""


class Watch:
    """Of a storage that has no mark."""

    _has_mark = False

    def __init__(self) -> None:
        self._kept: dict[Hashable, tuple[object, Any]] = {}
        self.wasted = 0
        """How many watches in a row, up to this one, have derived something and not reused it."""

    def holds(self, weight: Tensor) -> bool:
        return True

    def readable(self, weight: Tensor) -> Tensor:
        """Its values, for the engine to read."""
        return weight

    def _pieces(self, weight: Tensor) -> list[Any]:
        """Arrays over its memory, which the engine can read."""
        return [weight if weight.is_contiguous() else weight.T]

    def derived(
        self, weight: Tensor, key: Hashable, derive: Callable[[], T], is_decoding: bool
    ) -> T:
        """What `derive` gave for this part of the storage, unless that has changed since."""
        key = key, weight.dtype, weight.storage_offset(), weight.shape, weight.stride()
        kept = self._kept.get(key)
        if kept is not None and is_decoding and self._has_mark:
            stamp = kept[0]
        else:
            call = Call(weight, "cpu")
            stamp = [_native.fingerprint(call.take(each)) for each in self._pieces(weight)]
        if kept is None or kept[0] != stamp:
            self.wasted += not self._kept
            kept = self._kept[key] = stamp, derive()
        else:
            self.wasted = 0
        result: T = kept[1]
        return result


class _Marked(Watch):
    """It holds until the next write."""

    _has_mark = True

    def __init__(self, weight: Tensor, wasted: int) -> None:
        super().__init__()
        self.wasted = wasted
        torch._lazy_clone(weight.detach())
        self._address = _C._data_address(weight)
        size = weight.untyped_storage().nbytes()
        self._bytes = memoryview((ctypes.c_char * size).from_address(self._address)).cast("B")
        # These show most overwrites through a bare address.
        self._words = self._bytes[: size // 4 * 4].cast("I")[:: size // 4 // _SAMPLES | 1]
        self._samples = self._words.tobytes()

    def holds(self, weight: Tensor) -> bool:
        is_marked = _C._is_cow_tensor(weight) and _C._data_address(weight) == self._address
        return bool(is_marked and self._words.tobytes() == self._samples)

    def readable(self, weight: Tensor) -> Tensor:
        # Lending the weight itself would count as a write.
        return weight.detach().clone(memory_format=torch.contiguous_format)

    def _pieces(self, weight: Tensor) -> list[Any]:
        size, sides = weight.element_size(), zip(weight.shape, weight.stride(), strict=True)
        reach = 1 + sum((length - 1) * stride for length, stride in sides) if weight.numel() else 0
        memory = np.asarray(self._bytes)[weight.storage_offset() * size :][: reach * size]
        return [memory[at : at + _PIECE_BYTES] for at in range(0, len(memory), _PIECE_BYTES)]


def _owners(tensor: Tensor) -> tuple[int, int]:
    storage = tensor.untyped_storage()
    return _C._storage_Use_Count(storage._cdata), tensor._use_count()


@functools.cache
def _owners_if_alone() -> tuple[int, int]:
    return _owners(torch.nn.Parameter(torch.empty(1, device="cpu"), requires_grad=False))


def _new(weight: Tensor, wasted: int) -> Watch | None:
    storage = weight.untyped_storage()
    # Some readers ask for an address to write to, and so take the mark off after every pass.
    if not storage.resizable() or storage.is_shared() or wasted > 2:
        return Watch()
    # Another owner may hold an address. It may also be a sharding library, which saves memory.
    if storage.nbytes() < 4 or _owners(weight) != _owners_if_alone():
        return None
    try:
        return _Marked(weight, wasted)
    except RuntimeError:
        # Some allocators, such as that of pinned memory, have no copy-on-write.
        return None


def _is_watchable(weight: Tensor) -> bool:
    is_plain = type(weight) in _private.PLAIN and weight.is_cpu and weight.layout is torch.strided
    return is_plain and not weight.is_neg()


def of(weight: Tensor) -> Watch | None:
    """That of its storage. A new one starts only for a parameter itself, and not for a view."""
    if not _is_watchable(weight):
        return None
    storage = weight.untyped_storage()
    watch: Watch | None = getattr(storage, _ATTRIBUTE, None)
    if watch is None or not watch.holds(weight):
        wasted = watch.wasted if watch else 0
        watch = _new(weight, wasted) if type(weight) is torch.nn.Parameter else None
        setattr(storage, _ATTRIBUTE, watch)
    return watch


def end(weight: Tensor) -> None:
    if _is_watchable(weight) and hasattr(storage := weight.untyped_storage(), _ATTRIBUTE):
        delattr(storage, _ATTRIBUTE)
