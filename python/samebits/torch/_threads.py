"""Lets `cpu` work on PyTorch's own threads, which would otherwise spin on the cores it needs."""

import ctypes
import os
from collections.abc import Callable
from pathlib import Path

import torch

from .. import _native

_FORKED_WITHOUT_EXEC = 0x40
_loaded = ctypes.CDLL(None) if os.name == "posix" else None
_set_openmp_threads: Callable[[int], object] = getattr(_loaded, "omp_set_num_threads", int)
"""For the calling thread alone, unlike `torch.set_num_threads`. Without OpenMP it does nothing."""


def _was_forked() -> bool:
    """GCC's OpenMP would then wait for ever for the threads of the parent."""
    try:
        flags = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6]
    except OSError:
        return False
    return bool(int(flags) & _FORKED_WITHOUT_EXEC)


def share() -> None:
    if os.name == "posix" and not _was_forked():
        _native.share_threads()
        os.register_at_fork(before=_native.dismiss_threads)


def take() -> int:
    """Leaves PyTorch one thread and `cpu` all, on this thread. It gives how many it has taken."""
    if (count := torch.get_num_threads()) == 1:
        return 0
    _set_openmp_threads(1)
    _native.keep_threads(count)
    return count


def give_back(count: int) -> None:
    if count:
        _native.keep_threads(0)
        if torch.get_num_threads() == 1:
            _set_openmp_threads(count)
