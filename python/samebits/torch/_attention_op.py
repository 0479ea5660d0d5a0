"""Scaled dot-product attention as an op, over [sequence, batch, queries | keys | values]."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _native
from .._arrays import Call
from .._errors import BadValue, Unsupported
from . import _op
from ._layer_ops import draw_of

_SETTINGS = "int heads, int groups, int head_size, str accumulate, float probability"

_latest_table: tuple[Tensor, str, _native.Rotary] | None = None
"""The layers of a model share their angles, and the host makes the table."""


def _table(call: Call, angles: Tensor) -> _native.Rotary:
    global _latest_table
    latest, angles = _latest_table, angles.float().cpu()
    if latest is None or latest[1] != call.device.name or not torch.equal(latest[0], angles):
        latest = _latest_table = angles.clone(), call.device.name, _native.Rotary(call.take(angles))
    return latest[2]


def _engine(
    call: Call, angles: Tensor | None, seed: Tensor | None, *rest: Any
) -> _native.Attention:
    *geometry, accumulate, probability = rest
    rotary = None if angles is None else _table(call, angles)
    return _native.Attention(geometry, accumulate, rotary, probability, draw_of(seed, 0))


def _padding(mask: Tensor, causal: bool, batch: int, positions: int) -> Tensor | None:
    """[batch, positions]. A mask is obeyed under every mask type, or else refused."""
    shape = batch, 1, 1, positions
    if mask.dtype == torch.bool and mask.shape == shape:
        return mask[:, 0, 0]
    if mask.dtype != torch.bool or mask.ndim < 2 or mask.shape[-2:] != (positions, positions):
        raise BadValue(f"attention_mask must be bool of {list(shape)}, true at padding")
    if (mask.tril() if causal else mask).any():
        raise Unsupported(
            f"attention_mask hides more than the mask type does; give a mask of {list(shape)} "
            "with the type padding or padding_causal"
        )
    return None


def _forward(
    qkv: Tensor, angles: Tensor | None, seed: Tensor | None, mask: Any, causal: bool, *rest: Any
) -> Any:
    call = Call(qkv)
    padding = None if mask is None else _padding(mask, causal, qkv.shape[1], qkv.shape[0])
    engine = _engine(call, angles, seed, *rest)
    y, saved = engine.forward(call.take(qkv), causal, call.take_optional(padding))
    return call.give(y), *map(call.give, saved)


def _forward_shapes(
    qkv: Tensor, angles: Any, seed: Any, mask: Any, causal: bool, *rest: Any
) -> Any:
    (positions, batch, _), (heads, groups, size) = qkv.shape, rest[:3]
    queries = heads // groups * positions
    saved = (queries, size), (positions, size), (positions, size), (queries, positions)
    y = qkv.new_empty(positions, batch, heads * size)
    return y, *[qkv.new_empty(batch, groups, *each) for each in saved]


def _backward(dy: Tensor, *rest: Any) -> Any:
    call = Call(dy)
    saved = [call.take(each) for each in rest[:4]]
    return call.give(_engine(call, *rest[4:]).backward(saved, call.take(dy)))


def _backward_shapes(dy: Tensor, *rest: Any) -> Tensor:
    heads, groups, size = rest[6:9]
    return dy.new_empty(*dy.shape[:2], (heads + 2 * groups) * size)


_backward_op = _op.define(
    "attention_backward(Tensor dy, Tensor q, Tensor k, Tensor v, Tensor probabilities, "
    f"Tensor? angles, Tensor? seed, {_SETTINGS}) -> Tensor",
    _backward,
    _backward_shapes,
)


def _save(arguments: Sequence[Any], saved: Sequence[Tensor]) -> Any:
    return [*saved, *arguments[1:3]], tuple(arguments[5:])


attention = _op.differentiable(
    "attention",
    f"Tensor qkv, Tensor? angles, Tensor? seed, Tensor? mask, bool causal, {_SETTINGS}",
    5,
    _forward,
    _forward_shapes,
    _save,
    lambda saved, settings, dy: [_backward_op(dy, *saved, *settings)],
)
