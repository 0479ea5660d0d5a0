"""Scaled dot-product attention as an op, and the rounding that FP8 attention puts around it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _native
from .._arrays import Call
from .._errors import BadValue, Unsupported
from . import _captures, _op
from ._codes import built
from ._seeds import draw_of
from ._tokens import within_reach

CACHE = "cache"
"""In place of the keys' format: packed, and without a gradient."""
_HIDDEN_BELOW = -1e4


class Arguments(NamedTuple):
    """Those after the queries, keys and values. Of each pair, the first is for the queries."""

    bias: Tensor | None
    mask: Tensor | None
    slopes: Tensor | None
    seed: Tensor | None
    query_padding: Tensor | None
    query_ends: Tensor | None
    query_starts: Tensor | None
    key_padding: Tensor | None
    key_ends: Tensor | None
    key_starts: Tensor | None
    query_format: str
    key_format: str
    before: int
    after: int
    bottom_right: bool
    is_causal: bool
    scale: float | None
    bias_type: str
    needs_dbias: bool
    accumulate: str
    probability: float


_TENSORS = Arguments._fields.index("query_format")
_ARGUMENTS = (
    "".join(f"Tensor? {name}, " for name in Arguments._fields[:_TENSORS])
    + "str query_format, str key_format, int before, int after, bool bottom_right, bool is_causal, "
    "float? scale, str bias_type, bool needs_dbias, str accumulate, float probability"
)


def _hidden(mask: Tensor, is_causal: bool) -> Tensor:
    """True where a key is hidden. Hugging Face's models hand a layer masks of two other kinds."""
    if mask.is_floating_point():
        if not ((mask == 0) | (mask <= _HIDDEN_BELOW)).all():
            raise BadValue(
                "an attention_mask of floats must be 0, or very negative where a key is hidden; "
                "give other values as core_attention_bias"
            )
        return mask != 0
    if mask.dtype != torch.bool:
        raise BadValue(f"attention_mask is {mask.dtype}; expected bool, true where a key is hidden")
    is_square = mask.ndim > 1 and mask.shape[-1] == mask.shape[-2]
    return mask ^ _marks_what_is_seen(mask) if is_causal and is_square else mask


def _marks_what_is_seen(mask: Tensor) -> Tensor:
    """Read as hidden keys, it would spare the future, and hide a token from itself and its next."""
    own, previous = mask.diagonal(0, -2, -1), mask.diagonal(-1, -2, -1)
    return ~mask.triu(1).any() & (own[..., 1:] & previous).any() & (mask.any(-2) == own).all()


def _side(call: Call, layout: str, padding: Tensor | None, *sums: Tensor | None) -> Any:
    """`sums` are the ends of the sequences, and their starts."""
    if any(each is not None and each.is_cuda for each in sums):
        _captures.refuse("attention that reads cu_seqlens back from the card")
    hidden: object = None
    if padding is not None:
        padding = _hidden(within_reach(padding), False)
        hidden = call.take(padding) if padding.is_cuda else padding.numpy().tobytes()
    lists = [None if each is None else each.tolist() for each in sums]
    return "thd" if layout == CACHE else layout, hidden, *lists


def _engine(call: Call, q: Tensor, it: Arguments) -> _native.Attention:
    if it.slopes is not None and it.slopes.is_cuda:
        _captures.refuse("attention that reads alibi_slopes back from the card")
    slopes = None if it.slopes is None else it.slopes.float().flatten().tolist()
    if slopes is None and it.bias_type == "alibi":
        slopes = _native.alibi_slopes(q.shape[-2])
    settings = {
        "sides": (
            _side(call, it.query_format, it.query_padding, it.query_ends, it.query_starts),
            _side(call, it.key_format, it.key_padding, it.key_ends, it.key_starts),
        ),
        "window": [None if side < 0 else side for side in (it.before, it.after)],
        "bottom_right": it.bottom_right,
        "scale": it.scale,
        "mask": None if it.mask is None else call.take(_hidden(it.mask, it.is_causal)),
        "bias": call.take_optional(it.bias),
        "bias_is_scaled": it.bias_type == "pre_scale_bias",
        "slopes": slopes,
        "probability": it.probability,
        "draw": draw_of(call, it.seed, 0),
        "accumulate": it.accumulate,
    }
    return _native.Attention(settings)


def _forward(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Any:
    call = Call(q)
    y, totals = _engine(call, q, Arguments(*rest)).forward([call.take(it) for it in (q, k, v)])
    return call.give(y), call.give(totals)


def _forward_shapes(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Any:
    totals = q.new_empty((*q.shape[:-1], 2), dtype=torch.float32).flatten(0, -3)
    return q.new_empty((*q.shape[:-1], v.shape[-1])), totals


def _backward(dy: Tensor, y: Tensor, totals: Tensor, *rest: Any) -> Any:
    call, qkv, arguments = Call(dy), rest[:3], Arguments(*rest[3:])
    if arguments.key_format == CACHE:
        raise Unsupported("a pass with inference_params has no gradient")
    _op.check_allocated(*qkv, y)
    gradients, dbias = _engine(call, qkv[0], arguments).backward(
        [call.take(each) for each in qkv],
        (call.take(y), call.take(totals)),
        call.take(dy),
        arguments.needs_dbias,
    )
    return *map(call.give, gradients), call.give(dbias) if dbias else dy.new_empty(0)


def _backward_shapes(dy: Tensor, y: Tensor, totals: Tensor, *rest: Any) -> Any:
    bias = rest[3] if Arguments(*rest[3:]).needs_dbias else dy.new_empty(0)
    return tuple(each.new_empty(each.shape) for each in (*rest[:3], bias))


_backward_op = _op.define(
    "attention_backward(Tensor dy, Tensor y, Tensor totals, Tensor q, Tensor k, Tensor v, "
    f"{_ARGUMENTS}) -> (Tensor, Tensor, Tensor, Tensor)",
    _backward,
    _backward_shapes,
)


def _gradients(saved: Sequence[Any], settings: Any, dy: Tensor) -> list[Tensor | None]:
    *gradients, dbias = _backward_op(dy, *saved, *settings)
    return [*gradients, dbias if Arguments(*saved[5:], *settings).needs_dbias else None]


attention = _op.differentiable(
    "attention",
    f"Tensor q, Tensor k, Tensor v, {_ARGUMENTS}",
    2,
    _forward,
    _forward_shapes,
    lambda given, results: ([*results, *given[: 3 + _TENSORS]], tuple(given[3 + _TENSORS :])),
    _gradients,
    saves_result=True,
)


def _through_fp8(x: Tensor, recipe: str, is_gradient: bool) -> Any:
    call = Call(x)
    return call.give(_native.through_fp8(built(recipe), call.take(x), is_gradient))


_gradient_through_fp8 = _op.define(
    "gradient_through_fp8(Tensor dy, str recipe) -> Tensor",
    lambda dy, recipe: _through_fp8(dy, recipe, True),
    lambda dy, recipe: dy.new_empty(dy.shape),
)
through_fp8 = _op.differentiable(
    "through_fp8",
    "Tensor x, str recipe, bool rounds_gradient",
    1,
    lambda x, recipe, later: (x.clone() if later else _through_fp8(x, recipe, False),),
    lambda x, recipe, later: (x.clone() if later else x.new_empty(x.shape),),
    lambda given, _: ([], tuple(given[1:])),
    lambda _, settings, dy: [_gradient_through_fp8(dy, settings[0]) if settings[1] else dy],
)
"""Gives `x`, or else its gradient, the values that it has in FP8."""
