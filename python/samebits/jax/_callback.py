"""Calls a pure function of NumPy arrays from compiled code."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import jax
import numpy as np
from jax import lax
from jax.experimental.buffer_callback import buffer_callback
from jax.sharding import NamedSharding, PartitionSpec

from .._errors import Error, Unsupported

# In the key of JAX's caches, so that after a failure the next step is traced again, and raises.
_failure = jax.make_user_context(None)


def raise_any_failure() -> None:
    """Raises what a callback on one of several devices could not."""
    if (cause := _failure.value) is not None:
        _failure.set_global(None)
        raise Error(f"a product failed on one of several devices, and gave NaN: {cause}") from cause


def _failing_later(function: Callable[..., Any], shapes: Any, *arrays: Any) -> Any:
    """If one device stops, the others wait for it in a collective until XLA ends the process."""
    try:
        return function(*arrays)
    except Exception as error:
        if _failure.value is None:
            _failure.set_global(error)
            logging.getLogger("samebits").error("a product failed, and gives NaN: %s", error)
        return jax.tree.map(lambda each: np.full(each.shape, np.nan, each.dtype), shapes)


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _call(function: Callable[..., Any], shapes: Any, arguments: Any) -> Any:
    def on_numpy(*arrays: Any) -> Any:
        return function(*jax.tree.map(np.asarray, arrays))

    def in_place(context: object, results: Any, *buffers: Any) -> None:
        jax.tree.map(np.copyto, jax.tree.map(np.asarray, results), on_numpy(*buffers))

    if jax.default_backend() != "cpu":
        return jax.pure_callback(on_numpy, shapes, *arguments, vmap_method="sequential")
    # pure_callback copies large arguments on the threads that run callbacks, and hangs if all wait.
    return buffer_callback(in_place, shapes, vmap_method="sequential")(*arguments)


@_call.defjvp
def _refuse_derivative(*_: Any) -> NoReturn:
    raise Unsupported("samebits.jax.dense has no second or forward-mode derivative")


def on_host(
    function: Callable[..., Any], results: Any, *arguments: Any, fails_alike: bool = False
) -> Any:
    """It gets whole arrays, or a shard's. `results` has the shapes and types that it gives.

    `fails_alike` promises that if it raises on one device, it does on all.
    """
    meshes = [jax.typeof(array).sharding.mesh for array in jax.tree.leaves(arguments)]
    mesh = next((mesh for mesh in meshes if not (mesh.empty or mesh.manual_axes)), None)

    def replicate(arrays: Any) -> Any:
        # XLA would do the same unasked, and log a warning for each array.
        if mesh is None:
            return arrays
        move: Any = jax.sharding.reshard if mesh.explicit_axes else lax.with_sharding_constraint
        return move(arrays, NamedSharding(mesh, PartitionSpec()))

    shapes = jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype), results)
    if not fails_alike and any(mesh.size > 1 for mesh in meshes):
        function = partial(_failing_later, function, shapes)
    return replicate(_call(function, shapes, replicate(arguments)))
