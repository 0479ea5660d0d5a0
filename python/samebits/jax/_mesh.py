"""Mesh axes: which ones share an amax, and how a callback's results lie on them."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from .._errors import BadType, Unsupported
from . import _devices


@dataclass(frozen=True)
class MeshResource:
    """The mesh axes of each kind of parallelism.

    Shards along `pp_resource` and `ep_resource` hold different layers, and keep their own amaxes.
    """

    dp_resource: str | None = None
    tp_resource: str | None = None
    tpsp_resource: str | None = None
    fsdp_resource: str | None = None
    pp_resource: str | None = None
    cp_resource: str | None = None
    ep_resource: str | None = None

    def __post_init__(self) -> None:
        for name, axis in vars(self).items():
            if not isinstance(axis, str | None):
                raise BadType(f"{name} is {axis!r}; expected the name of a mesh axis")


def ensure_wholly_mapped() -> None:
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.manual_axes and len(mesh.manual_axes) < len(mesh.axis_names):
        raise Unsupported(
            f"shard_map maps only {mesh.manual_axes} of {mesh.axis_names}; JAX's callbacks need all"
        )


def varying(*arrays: Any) -> frozenset[str]:
    """The mapped axes along which any of them may differ."""
    types = [jax.typeof(array) for array in jax.tree.leaves(arrays)]
    return frozenset(axis for each in types for axis in each.manual_axis_type.varying)


def _untracked() -> frozenset[str]:
    """Under `pmap` or `check_vma=False`, types do not say which arrays differ between shards."""
    mapped = jax.sharding.get_abstract_mesh().manual_axes
    return frozenset(axis for axis in mapped if not varying(lax.axis_index(axis)))


def amax_axes(resource: MeshResource, scale: Any) -> tuple[str, ...]:
    """Those along which shards hold copies of one state, though its type does not say so."""
    copies = _untracked() | varying(scale) & set(vars(resource).values())
    return tuple(sorted(copies - {resource.pp_resource, resource.ep_resource}, key=str))


def vary(array: Any, axes: frozenset[str]) -> Any:
    # Its gradient is a collective.
    with jax.named_scope(_devices.OURS):
        return lax.pcast(array, tuple(sorted(axes - varying(array))), to="varying")


def place(result: Any, like: Any, spec: PartitionSpec | None = None) -> Any:
    """Gives a callback's result, which JAX takes to be replicated, the layout of `like`."""
    sharding = jax.typeof(like).sharding
    if sharding.mesh.explicit_axes:
        spec = sharding.spec if spec is None else spec
        result = jax.sharding.reshard(result, NamedSharding(sharding.mesh, spec))
    return vary(result, varying(like))


def place_product(y: Any, x: Any, kernel: Any, summed: int = 1) -> Any:
    """Rows lie as the input's do, and columns as the kernel's, unless the rows have that axis.

    The product sums over the last `summed` dimensions of `x`, and the first of `kernel`.
    """
    rows = tuple(jax.typeof(x).sharding.spec)[:-summed]
    taken = set(jax.tree.leaves(rows))
    columns = [
        None if taken & set(jax.tree.leaves(axes)) else axes
        for axes in tuple(jax.typeof(kernel).sharding.spec)[summed:]
    ]
    like = kernel if jax.typeof(x).sharding.mesh.empty else x
    return place(y, like, PartitionSpec(*rows, *columns))


def reshaped(array: Any, *shape: int) -> Any:
    """Gathers it first: few reshapes can keep an explicit layout, and a product needs none."""
    return place(array, array, PartitionSpec()).reshape(shape)


@jax.custom_batching.custom_vmap
def _over_batch(bits: Any, scale: Any) -> Any:
    return bits


@_over_batch.def_vmap
def _over_batch_rule(size: int, is_batched: list[bool], bits: Any, scale: Any) -> tuple[Any, bool]:
    if is_batched[1]:
        # Each member has its own state, but an outer vmap may still share it.
        return _over_batch(bits, scale), is_batched[0]
    # Or there would be a tally for each member.
    return _over_batch(bits.max(axis=0, initial=0), scale), False


def over_batch(amaxes: Any, scale: Any) -> Any:
    """The maximum over the members of any `vmap` that share `scale`."""
    # Amaxes have the order of their bits, and XLA would flush subnormal floats.
    bits = _over_batch(lax.bitcast_convert_type(amaxes, jnp.int32), scale)
    return lax.bitcast_convert_type(bits, jnp.float32)
