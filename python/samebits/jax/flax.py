"""Flax modules, at TransformerEngine's path."""

from typing import TYPE_CHECKING

from .._errors import Unsupported
from ._dense_general import DenseGeneral

__all__ = ["DenseGeneral"]

_MISSING = """
    DotProductAttention LayerNorm LayerNormDenseGeneral LayerNormMLP MultiHeadAttention
    RelativePositionBiases TransformerEngineBase TransformerLayer TransformerLayerType
    extend_logical_axis_rules make_dot_general_cls wrap_function_in_te_state_module
""".split()

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name in _MISSING:
            raise Unsupported(f"{__name__} has no {name}; use flax.linen around DenseGeneral")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
