"""Amaxes in a form whose sum still tells the largest, since JAX can only add cotangents.

A tally is an invertible Bloom lookup table. An amax adds a 1 and its four bytes to one cell of each
table. Those are small integers, so sums of tallies are exact in any order.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

_TABLES, _CELLS = 3, 1024
_SHIFTS = np.array([0, 8, 16, 24], np.uint32)
SHAPE = (_TABLES, _CELLS, 1 + len(_SHIFTS))


def _cells(bits: Any) -> Any:
    """For uint32 of either library: a last dimension with the cell in each table."""
    for factor in 0x9E3779B1, 0x85EBCA6B, 0xC2B2AE35:
        bits = (bits ^ bits >> 15) * np.uint32(factor)
    return (bits[..., None] >> np.array([2, 12, 22], np.uint32)) % _CELLS


def of(amaxes: Any) -> Any:
    """One tally for each of a vector of amaxes."""
    bits = lax.bitcast_convert_type(amaxes, jnp.uint32)
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        entries = jnp.pad(bits[:, None] >> _SHIFTS & 255, [(0, 0), (1, 0)], constant_values=1)
        is_own = _cells(bits)[..., None] == jnp.arange(_CELLS, dtype=jnp.uint32)
        return (is_own[..., None] * entries[:, None, None]).astype(jnp.float32)


def largest(tally: Any) -> Any:
    """The largest amax in a sum of tallies, or None if it holds too many to tell them apart."""
    tally, found, tables = tally.astype(np.int64), np.uint32(0), np.arange(_TABLES)
    while tally.any():
        # Take out each amax that has a cell to itself, which may leave others alone in theirs.
        table, cell = np.nonzero(tally[..., 0])
        entries = tally[table, cell]
        bits = (entries[:, 1:] // entries[:, :1] << _SHIFTS).sum(axis=1).astype(np.uint32)
        cells = _cells(bits)
        is_alone = (
            (entries % entries[:, :1] == 0).all(axis=1)
            & (cells[np.arange(len(bits)), table] == cell)
            & (tally[tables, cells] >= entries[:, None]).all(axis=(1, 2))
        )
        bits, first = np.unique(bits[is_alone], return_index=True)
        np.subtract.at(tally, (tables, _cells(bits)), entries[is_alone][first, None])
        if not len(bits) or tally.min() < 0:
            return None
        # Amaxes have the order of their bits.
        found = max(found, bits[-1])
    return found.view(np.float32)
