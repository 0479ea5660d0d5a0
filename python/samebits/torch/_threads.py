"""Lets `cpu` work on PyTorch's own threads, which would otherwise spin on the cores it needs."""

from pathlib import Path

from .. import _native

_FORKED_WITHOUT_EXEC = 0x40


def _was_forked() -> bool:
    """GCC's OpenMP would then wait for ever for the threads of the parent."""
    try:
        flags = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6]
    except OSError:
        return False
    return bool(int(flags) & _FORKED_WITHOUT_EXEC)


def share() -> None:
    if not _was_forked():
        _native.share_threads()
