"""Keeps the devices of one `pmap` or `shard_map` from waiting for each other in vain.

A device that stops, or skips a collective, leaves the others waiting until XLA ends the process.
A product cannot see what surrounds it, so each mapped function is looked at when it is compiled.
"""

import functools
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax._src.interpreters import mlir
from jax._src.shard_map import shard_map_p
from jax.experimental import io_callback
from jax.extend.core import jaxprs_in_params

from .._errors import Error, Unsupported

OURS = "samebits_op"
"""The `jax.named_scope` of our callbacks and collectives."""
_MESSAGE = jax.ShapeDtypeStruct((512,), np.uint8)
_failures: deque[str] = deque()


def failing_later(function: Callable[..., Any], shapes: Any) -> Callable[..., Any]:
    """If it raises, it gives NaN, and all devices raise at the end of the mapped function."""
    _watch_mapped_functions()

    def guarded(*arrays: Any) -> Any:
        try:
            return function(*arrays)
        except Exception as error:
            _failures.append(str(error) or repr(error))
            return jax.tree.map(lambda each: np.full(each.shape, np.nan, each.dtype), shapes)

    return guarded


def _take_failure(after: object) -> Any:
    message = ""
    try:
        message = _failures.popleft()
        _failures.clear()
    except IndexError:
        pass
    return np.frombuffer(message.encode().ljust(_MESSAGE.size, b"\0"), np.uint8, _MESSAGE.size)


def _raise_first(messages: Any) -> None:
    message = next(filter(np.any, np.asarray(messages))).tobytes().rstrip(b"\0")
    raise Error(f"a product failed on one of several devices: {message.decode(errors='ignore')}")


def _raise_any_failure(*results: Any) -> None:
    axes = jax.sharding.get_abstract_mesh().manual_axes
    numbers = [
        jax.random.key_data(each) if jnp.issubdtype(each.dtype, jax.dtypes.prng_key) else each
        for each in results
    ]
    # It reads every result, and so runs after all products and collectives.
    own = io_callback(_take_failure, _MESSAGE, sum(map(jnp.count_nonzero, numbers)))
    messages = lax.all_gather(own, axes)
    lax.cond(messages.any(), lambda: io_callback(_raise_first, None, messages), lambda: None)


def _may_branch(equation: Any, check_vma: bool) -> bool:
    """Whether devices may go different ways in it."""
    if equation.primitive.name == "cond":
        condition = equation.invars[0]
    elif equation.primitive.name == "while":
        condition = equation.params["cond_jaxpr"].jaxpr.outvars[0]
    else:
        return False
    return not check_vma or bool(condition.aval.manual_axis_type.varying)


def _ours(jaxpr: Any, check_vma: bool, in_branch: bool = False) -> Iterator[bool]:
    """For each of our operations, whether it is a collective that some devices may skip."""
    for equation in jaxpr.eqns:
        if OURS in str(equation.source_info.name_stack):
            yield in_branch and equation.primitive.name.startswith("psum")
        for inner in jaxprs_in_params(equation.params):
            yield from _ours(inner, check_vma, in_branch or _may_branch(equation, check_vma))


def _lower(rule: Callable[..., Any], context: Any, *operands: Any, **mapped: Any) -> Any:
    ours = list(_ours(mapped["jaxpr"], mapped["check_vma"])) if mapped["mesh"].size > 1 else []
    if any(ours):
        raise Unsupported(
            "a layer cannot reduce its amaxes or gradients inside a cond or a while_loop, where "
            "devices may go different ways. Loop with scan, and before the cond, pass the state "
            "through samebits.jax.share_state"
            + (", then it and the parameters through lax.pcast" if mapped["check_vma"] else "")
        )
    results = list(rule(context, *operands, **mapped))
    if ours and any(each.size for each in context.avals_out):
        layout = dict(mesh=mapped["mesh"], in_specs=mapped["out_specs"], out_specs=None)
        check = jax.shard_map(_raise_any_failure, **layout, check_vma=False)
        after = context.replace(avals_in=context.avals_out, avals_out=[], tokens_out=None)
        mlir.lower_fun(lambda *arrays: check(*arrays) or ())(after, *results)
    return results


@functools.cache
def _watch_mapped_functions() -> None:
    """JAX has no hook for this."""
    rule = mlir._lowerings[shard_map_p].rule
    mlir.register_lowering(shard_map_p, functools.partial(_lower, rule))
