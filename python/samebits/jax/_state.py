"""The state of delayed scaling, whose gradient is the next state.

`_shared` adds a tally to a state. Each product gives its amaxes as that tally's cotangent,
JAX adds those up, and the backward pass of `_shared` turns the sum into the next state.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._errors import BadType, BadValue
from ..recipe import DelayedScaling
from . import _autocast, _devices, _host, _mesh, _tally
from ._autocast import Scope
from ._callback import on_host
from ._host import State

NAMES = tuple(name for names in _host.NAMES.values() for name in names)
TALLY = "tally"


def init_state() -> dict[str, jax.Array]:
    """The first state of one `dense`. It is empty if the scope names a recipe that has none."""
    scope = _autocast.current()
    recipe = scope.recipe if scope.names_recipe else DelayedScaling()
    if not isinstance(recipe, DelayedScaling):
        return {}
    state = _host.first_state(recipe.amax_history_len)
    return {name: jnp.asarray(array) for name, array in state.items()}


def checked(scope: Scope, state: object, may_be_stacked: bool = False) -> State | None:
    """None if it holds no arrays."""
    if not isinstance(state, Mapping | None):
        raise BadType(f"state is a {type(state).__name__}; expected a dict from init_state()")
    if state is None or all(array is None for array in state.values()):
        return None
    if set(state) - {TALLY} != set(NAMES):
        raise BadValue(f"state has {list(state)}; expected {list(NAMES)}")
    for name, array in state.items():
        if not isinstance(array, jax.Array | np.ndarray):
            raise BadType(f"{name} is a {type(array).__name__}; expected an array")
        if array.dtype != jnp.float32:
            raise BadType(f"{name} is {array.dtype}; expected float32")
    if scope.is_delayed:
        stack = state["scale_fwd"].shape[:-1] if may_be_stacked else ()
        for name, first in _host.first_state(getattr(scope.recipe, "amax_history_len", 0)).items():
            if state[name].shape != (*stack, *first.shape):
                raise BadValue(
                    f"{name} is {state[name].shape}; expected {(*stack, *first.shape)}. Make the "
                    "state under a recipe with the same amax_history_len"
                )
        if not isinstance(state["scale_fwd"], jax.core.Tracer):
            _host.refuse_sums(_host.uses({"scale_fwd": np.asarray(state["scale_fwd"])}))
    return dict(state)


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _shared(scope: Scope, axes: tuple[str, ...], state: State) -> State:
    # Nothing reads its values. Made from the state, it is batched and sharded as that is.
    scale = state["scale_fwd"]
    tally = jnp.broadcast_to(scale[..., None, None, None], (*scale.shape, *_tally.SHAPE))
    return state | {TALLY: tally}


@partial(jax.jit, static_argnums=(0, 1))
def _update(scope: Scope, axes: tuple[str, ...], state: State, cotangent: State) -> tuple[State]:
    if not scope.is_delayed:
        return (state,)
    tally = cotangent[TALLY]
    if axes:
        with jax.named_scope(_devices.OURS):
            tally = lax.psum(tally, axes)
    updated = on_host(partial(_host.update, scope), state, state, tally)
    return (jax.tree.map(_mesh.place, updated, state),)


_shared.defvjp(lambda scope, axes, state: (_shared(scope, axes, state), state), _update)


@partial(jax.jit, static_argnums=0)
def shared(scope: Scope, state: State) -> State:
    """`state` with a tally, whose cotangent leads to one update."""
    if TALLY in state:
        return state
    return _shared(scope, _mesh.amax_axes(scope.mesh_resource, state["scale_fwd"]), state)


def share_state(states: Any) -> Any:
    """Lets layers run more than once in a step. It takes one state or a whole collection.

    Call it once, inside `autocast` and the function that is differentiated. All uses then have the
    same scales, and the state is updated once, under this scope's recipe, with the largest of their
    amaxes.
    """
    scope = _autocast.current()

    def is_state(node: object) -> bool:
        return isinstance(node, Mapping) and "scale_fwd" in node

    def share(node: Any) -> Any:
        state = checked(scope, node, may_be_stacked=True) if is_state(node) else None
        return node if state is None else shared(scope, state)

    if scope.recipe is None:
        # Outside a scope there is no recipe to update with.
        return states
    return jax.tree.map(share, states, is_leaf=is_state)
