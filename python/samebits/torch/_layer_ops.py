"""Norms, activations and dropout as ops."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _native
from .._arrays import Call, type_name
from . import _op
from ._seeds import draw_of


def _like_first(x: Tensor, *rest: Any) -> Tensor:
    return x.new_empty(x.shape)


def _norm(x: Tensor, gamma: Tensor, beta: Tensor | None, *rule: Any) -> Any:
    call = Call(x)
    y, mean, factor = _native.Norm(*rule).forward(
        call.take(x), call.take(gamma), call.take_optional(beta)
    )
    return call.give(y), call.give(mean) if mean else x.new_empty(0).float(), call.give(factor)


def norm_shapes(x: Tensor, gamma: Tensor, beta: Tensor | None, kind: str, *rest: Any) -> Any:
    factor = x.new_empty(x.shape[:-1], dtype=torch.float32).flatten()
    return (
        _like_first(x),
        _like_first(factor) if kind == "layernorm" else factor.new_empty(0),
        factor,
    )


def _norm_backward(
    dy: Tensor, x: Tensor, gamma: Tensor, mean: Tensor, factor: Tensor, beta_type: Any, *rule: Any
) -> Any:
    _op.check_allocated(x, gamma)
    call = Call(dy)
    incoming, statistics = call.take(dy), [call.take(mean), call.take(factor)]
    dx, dgamma = _native.Norm(*rule).backward(call.take(x), call.take(gamma), statistics, incoming)
    dbeta = beta_type and _native.bias_gradient(incoming).convert(type_name(beta_type))
    dgamma = call.give(dgamma.convert(type_name(gamma.dtype)))
    return call.give(dx), dgamma, call.give(dbeta) if dbeta else dy.new_empty(0)


_NORM_RULE = "str kind, float eps, bool zero_centered_gamma"
_norm_backward_op = _op.define(
    "norm_backward(Tensor dy, Tensor x, Tensor gamma, Tensor mean, Tensor factor, "
    f"ScalarType? beta_type, {_NORM_RULE}) -> (Tensor, Tensor, Tensor)",
    _norm_backward,
    lambda dy, x, gamma, mean, factor, beta_type, *rule: (
        _like_first(x),
        _like_first(gamma),
        dy.new_empty(gamma.shape if beta_type else 0, dtype=beta_type),
    ),
)


def _save_norm(arguments: Sequence[Any], statistics: Sequence[Tensor]) -> Any:
    x, gamma, beta, *rule = arguments
    return [x, gamma, *statistics], (None if beta is None else beta.dtype, *rule)


def norm_gradients(saved: Sequence[Tensor], settings: Any, dy: Tensor) -> list[Tensor | None]:
    dx, dgamma, dbeta = _norm_backward_op(dy, *saved, *settings)
    return [dx, dgamma, None if settings[0] is None else dbeta]


norm = _op.differentiable(
    "norm",
    f"Tensor x, Tensor gamma, Tensor? beta, {_NORM_RULE}",
    3,
    _norm,
    norm_shapes,
    _save_norm,
    norm_gradients,
)


def _activation(x: Tensor, name: str) -> tuple[Tensor]:
    call = Call(x)
    return (call.give(_native.Activation(name).forward(call.take(x))),)


def activation_shapes(x: Tensor, name: str) -> tuple[Tensor]:
    return (x.new_empty((*x.shape[:-1], x.shape[-1] // (1 + _native.Activation(name).is_gated))),)


def _activation_backward(x: Tensor, dy: Tensor, name: str) -> Any:
    call = Call(dy)
    return call.give(_native.Activation(name).backward(call.take(x), call.take(dy)))


activation_backward = _op.define(
    "activation_backward(Tensor x, Tensor dy, str name) -> Tensor",
    _activation_backward,
    _like_first,
)
activation = _op.differentiable(
    "activation",
    "Tensor x, str name",
    1,
    _activation,
    activation_shapes,
    lambda arguments, _: (arguments[:1], arguments[1]),
    lambda saved, name, dy: [activation_backward(saved[0], dy, name)],
)


def _dropout(
    x: Tensor, residual: Tensor | None, seed: Tensor | None, probability: float, draws: int
) -> tuple[Tensor]:
    call = Call(x)
    draw = draw_of(call, seed, draws)
    y = _native.dropout(call.take(x), call.take_optional(residual), probability, draw)
    return (call.give(y),)


def _dropout_gradients(saved: Sequence[Any], settings: Any, dy: Tensor) -> list[Tensor | None]:
    has_residual, *drop = settings
    dx = dy if saved[0] is None else torch.ops.samebits.dropout(dy, None, *saved, *drop)[0]
    return [dx, dy if has_residual else None]


dropout_add = _op.differentiable(
    "dropout",
    "Tensor x, Tensor? residual, Tensor? seed, float probability, int earlier_draws",
    1,
    _dropout,
    lambda x, *rest: (_like_first(x),),
    lambda arguments, _: (arguments[2:3], (arguments[1] is not None, *arguments[3:])),
    _dropout_gradients,
)
"""dropout(x) + residual, rounded once. Without a seed, nothing is dropped."""
