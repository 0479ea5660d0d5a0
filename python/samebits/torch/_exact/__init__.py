"""Takes over PyTorch's own ops. `routing` sends each to a kernel, to PyTorch, or to a refusal."""

from .scope import exact

__all__ = ["exact"]
