"""The compositions, by family. Importing a module registers its ops."""

from . import (
    attention,
    conversions,
    convolutions,
    doubles,
    draws,
    indexing,
    losses,
    norms,
    pooling,
    products,
    recurrent,
    reductions,
    resampling,
    sorting,
)

__all__ = [
    "attention",
    "conversions",
    "convolutions",
    "doubles",
    "draws",
    "indexing",
    "losses",
    "norms",
    "pooling",
    "products",
    "recurrent",
    "reductions",
    "resampling",
    "sorting",
]
