"""The engine's `Linear` as a differentiable function."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .. import _backend
from .._errors import BadType, BadValue
from . import _autocast, _host, _mesh, _state, _tally
from ._autocast import Scope
from ._callback import on_host
from ._host import State


def _output(function: Any, scope: Scope, x: Any, kernel: Any, *rest: Any) -> Any:
    result = jax.ShapeDtypeStruct((*x.shape[:-1], kernel.shape[1]), x.dtype)
    y = on_host(partial(function, scope), result, x, kernel, *rest)
    return _mesh.place_product(y, x, kernel)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _product(scope: Scope, x: Any, kernel: Any, bias: Any, state: State | None, tally: Any) -> Any:
    return _output(_host.infer, scope, x, kernel, bias, state)


def _forward(scope: Scope, *inputs: Any) -> tuple[Any, tuple[Any, ...]]:
    return _output(_host.forward, scope, *inputs[:-1]), inputs[:-1]


def _backward(scope: Scope, inputs: tuple[Any, ...], dy: Any) -> tuple[Any, ...]:
    operands, state, tally = inputs[:3], inputs[3], None
    results = operands, state and jax.ShapeDtypeStruct((3,), jnp.float32)
    gradients, amaxes = on_host(partial(_host.backward, scope), results, *inputs, dy)
    if state:
        tally = _tally.of(_mesh.over_batch(amaxes, state["scale_fwd"]))
        tally = _mesh.vary(tally, _mesh.varying(operands))
    return (*jax.tree.map(_mesh.place, gradients, operands), None, tally)


_product.defvjp(_forward, _backward)


# Without jit, every eager call would compile its callbacks again.
@partial(jax.jit, static_argnums=0)
def _dense(scope: Scope, operands: tuple[Any, ...], state: State | None) -> Any:
    state = state and _state.shared(scope, state)
    tally = state and state.pop(_state.TALLY)
    # JAX then adds up the shards' cotangents of what is replicated.
    along = _mesh.varying(operands, state)
    operands, tally = jax.tree.map(lambda array: _mesh.vary(array, along), (operands, tally))
    return _product(scope, *operands, state, tally)


def unquantized(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """`dense` with FP8 off, for operands that have been checked."""
    y: jax.Array = _dense(Scope(), (x, kernel, None), None)
    return y


def floats(name: str, array: object) -> jax.Array:
    if not isinstance(array, jax.Array | np.ndarray):
        raise BadType(f"{name} is a {type(array).__name__}; expected an array")
    if jax.dtypes.canonicalize_dtype(array.dtype, allow_extended_dtype=True) not in (
        jnp.float32,
        jnp.bfloat16,
        jnp.float16,
    ):
        raise BadType(f"{name} is {array.dtype}; expected float32, bfloat16 or float16")
    return jnp.asarray(array)


def dense(
    x: jax.typing.ArrayLike,
    kernel: jax.typing.ArrayLike,
    bias: jax.typing.ArrayLike | None = None,
    *,
    state: Mapping[str, Any] | None = None,
) -> jax.Array:
    """`x @ kernel + bias` under the running scope, in the type of `x`.

    `x` is [..., inputs] and `kernel` is [inputs, outputs]. Delayed scaling takes its scales from
    `state`, and gives the next state as the gradient with respect to it. See `init_state`.
    Without a state, each tensor is scaled by its own amax.
    """
    scope, x, kernel = _autocast.current(), floats("x", x), floats("kernel", kernel)
    bias = None if bias is None else floats("bias", bias)
    if kernel.ndim != 2:
        raise BadValue(f"kernel is {kernel.shape}; expected (inputs, outputs)")
    if x.shape[-1:] != kernel.shape[:1]:
        raise BadValue(f"x is {x.shape}; expected (..., {kernel.shape[0]})")
    if bias is not None and bias.shape != kernel.shape[1:]:
        raise BadValue(f"bias is {bias.shape}; expected {kernel.shape[1:]}")
    checked = _state.checked(scope, state)
    _mesh.ensure_wholly_mapped()
    # A missing backend is an error of ours here, and would be one of XLA's in the callback.
    _backend.choose()
    y: jax.Array = _dense(scope, (x, kernel, bias), checked)
    return y
