"""Tells whether a weight's memory has been written to.

A version counter misses writes through `.data`, NumPy and DLPack. But PyTorch can mark its own
memory as copy-on-write, and takes the mark off before it hands out an address to write to, by any
route. With no other owner, that copies nothing. Memory of a file, of NumPy or of several processes
has no mark, so it is read and hashed.
"""

import ctypes
import functools
from typing import Any

import torch
from torch import Tensor

from .. import _native
from .._arrays import Call
from . import _private

_C: Any = torch._C
_ATTRIBUTE = "_samebits_watch"
"""On the storage, so that tied weights share one, and what it keeps goes when they do."""
_SAMPLES = 16


def fingerprint(weight: Tensor) -> object:
    along_memory = weight.T if weight.ndim == 2 and not weight.is_contiguous() else weight
    return _native.fingerprint(Call(weight, "cpu").take(along_memory))


class Watch:
    """Of a storage that has no mark."""

    def __init__(self) -> None:
        self.kept: dict[Any, tuple[object, Any]] = {}
        """What has been derived from a part of it, with the `stamp` that this part had."""

    def holds(self, weight: Tensor) -> bool:
        return True

    def stamp(self, weight: Tensor) -> object:
        return fingerprint(weight)


class _Marked(Watch):
    """It holds until the next write."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        torch._lazy_clone(weight.detach())
        self._address = _C._data_address(weight)
        count = weight.untyped_storage().nbytes() // 4
        words = memoryview((ctypes.c_char * (4 * count)).from_address(self._address)).cast("B")
        # PyTorch cannot see a write to an address that it gave out before. These show most such.
        self._words = words.cast("I")[:: count // _SAMPLES | 1]
        self._samples = self._words.tobytes()

    def holds(self, weight: Tensor) -> bool:
        is_marked = _C._is_cow_tensor(weight) and _C._data_address(weight) == self._address
        return bool(is_marked and self._words.tobytes() == self._samples)

    def stamp(self, weight: Tensor) -> object:
        return None


def _owners(tensor: Tensor) -> tuple[int, int]:
    storage = tensor.untyped_storage()
    return _C._storage_Use_Count(storage._cdata), tensor._use_count()


@functools.cache
def _owners_if_alone() -> tuple[int, int]:
    return _owners(torch.nn.Parameter(torch.empty(1, device="cpu"), requires_grad=False))


def _new(weight: Tensor) -> Watch | None:
    storage = weight.untyped_storage()
    if not storage.resizable() or storage.is_shared():
        return Watch()
    # Another owner may hold an address. It may also be a sharding library, which saves memory.
    if storage.nbytes() < 4 or _owners(weight) != _owners_if_alone():
        return None
    try:
        return _Marked(weight)
    except RuntimeError:
        # Some allocators, such as that of pinned memory, have no copy-on-write.
        return None


def _is_watchable(weight: Tensor) -> bool:
    return type(weight) in _private.PLAIN and weight.is_cpu and weight.layout is torch.strided


def of(weight: Tensor) -> Watch | None:
    """That of its storage. A new one starts only for a parameter itself, and not for a view."""
    if not _is_watchable(weight):
        return None
    storage = weight.untyped_storage()
    watch: Watch | None = getattr(storage, _ATTRIBUTE, None)
    if watch is None or not watch.holds(weight):
        watch = _new(weight) if type(weight) is torch.nn.Parameter else None
        setattr(storage, _ATTRIBUTE, watch)
    return watch


def end(weight: Tensor) -> None:
    if _is_watchable(weight) and hasattr(storage := weight.untyped_storage(), _ATTRIBUTE):
        delattr(storage, _ATTRIBUTE)
