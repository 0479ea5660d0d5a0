"""Tells whether a weight's memory has been written to, without reading it.

A version counter misses writes through `.data`, NumPy and DLPack. But PyTorch can mark memory as
copy-on-write, and it takes the mark off before it hands out an address to write to, by any route.
With no other owner, that copies nothing.
"""

import ctypes
import functools
from typing import Any

import torch
from torch import Tensor

from . import _private

_C: Any = torch._C
_ATTRIBUTE = "_samebits_watch"
"""On the storage, so that tied weights share one, and what it keeps goes when they do."""
_SAMPLES = 16


class Watch:
    """Of one storage, from now until its next write."""

    def __init__(self, weight: Tensor) -> None:
        torch._lazy_clone(weight.detach())
        self.address = _C._data_address(weight)
        count = weight.untyped_storage().nbytes() // 4
        words = memoryview((ctypes.c_char * (4 * count)).from_address(self.address)).cast("B")
        # PyTorch cannot see a write to an address that it gave out before. These show most such.
        self.words = words.cast("I")[:: count // _SAMPLES | 1]
        self.samples = self.words.tobytes()
        self.kept: dict[Any, Any] = {}
        """What has been derived from the values."""


def _owners(tensor: Tensor) -> tuple[int, int]:
    storage = tensor.untyped_storage()
    return _C._storage_Use_Count(storage._cdata), tensor._use_count()


@functools.cache
def _owners_if_alone() -> tuple[int, int]:
    return _owners(torch.nn.Parameter(torch.empty(1, device="cpu"), requires_grad=False))


def of(weight: Tensor) -> Watch | None:
    """That of its storage, unless this has been written to since."""
    if type(weight) not in _private.PLAIN or not weight.is_cpu:
        return None
    storage = weight.untyped_storage()
    watch: Watch | None = getattr(storage, _ATTRIBUTE, None)
    if watch is None:
        return None
    is_there = _C._is_cow_tensor(weight) and _C._data_address(weight) == watch.address
    if is_there and watch.words.tobytes() == watch.samples:
        return watch
    setattr(storage, _ATTRIBUTE, None)
    return None


def start(weight: Tensor) -> Watch | None:
    """There is none if anything else may hold an address to write to."""
    if (watch := of(weight)) or type(weight) is not torch.nn.Parameter or not weight.is_cpu:
        return watch
    storage = weight.untyped_storage()
    # Only memory that PyTorch has allocated, and never shown to NumPy, can be resized.
    is_private = storage.resizable() and not storage.is_shared()
    if not is_private or storage.nbytes() < 4 or _owners(weight) != _owners_if_alone():
        return None
    try:
        watch = Watch(weight)
    except RuntimeError:
        # Some allocators, such as that of pinned memory, have no copy-on-write.
        return None
    setattr(storage, _ATTRIBUTE, watch)
    return watch


def end(weight: Tensor) -> None:
    if of(weight):
        setattr(weight.untyped_storage(), _ATTRIBUTE, None)
