"""Calls a pure function of NumPy arrays from compiled code."""

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import jax
import numpy as np
from jax.experimental.buffer_callback import buffer_callback
from jax.sharding import NamedSharding, PartitionSpec

from .._errors import Unsupported
from . import _devices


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


def on_host(function: Callable[..., Any], results: Any, *arguments: Any) -> Any:
    """It gets whole arrays, or a shard's. `results` has the shapes and types that it gives."""
    shapes = jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype), results)
    meshes = [jax.typeof(array).sharding.mesh for array in jax.tree.leaves(arguments)]
    mesh = max(jax.sharding.get_abstract_mesh(), *meshes, key=lambda mesh: mesh.size)
    if mesh.size <= 1:
        return _call(function, shapes, arguments)
    call = jax.named_call(
        partial(_call, _devices.failing_later(function, shapes), shapes), name=_devices.OURS
    )
    if mesh.manual_axes:
        return call(arguments)
    whole = PartitionSpec()
    if mesh.explicit_axes:
        arguments = jax.sharding.reshard(arguments, NamedSharding(mesh, whole))
    mapped = jax.shard_map(call, mesh=mesh, in_specs=whole, out_specs=whole, check_vma=False)
    return mapped(arguments)
