"""The scope in which modules run in FP8."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Literal, overload

import torch

from .. import _backend, _native
from .._errors import BadType, Error
from ..recipe import DelayedScaling, Recipe
from . import _ranks
from ._recompute import is_in_backward
from ._updates import Updates


@dataclass(frozen=True, eq=False)
class Scope:
    enabled: bool
    calibrating: bool
    recipe: Recipe
    engine_recipe: _native.Recipe
    group: _ranks.Handle | None
    """The ranks that reduce amaxes, or `None` if there is no reduction."""
    updates: Updates

    @property
    def is_delayed(self) -> bool:
        return self.enabled and self.recipe.delayed()


current: ContextVar[Scope | None] = ContextVar("samebits.torch.autocast", default=None)


def build(recipe: object) -> _native.Recipe:
    if not isinstance(recipe, Recipe):
        raise BadType(f"recipe is {recipe!r}; expected one of samebits.recipe")
    return recipe._build(torch.empty(0, device="cpu"))


@contextmanager
def autocast(
    enabled: bool = True,
    calibrating: bool = False,
    recipe: Recipe | None = None,
    amax_reduction_group: _ranks.Group = None,
) -> Iterator[None]:
    """Runs this thread's modules in FP8, by default under `DelayedScaling`.

    A scope replaces all settings of the one around it. Call `backward` outside it. Delayed scales
    are updated when the outermost scope ends, if it is enabled and gradients are on, and at the end
    of the backward pass. Amaxes are reduced over `amax_reduction_group`, by default all ranks.
    """
    recipe, outer = DelayedScaling() if recipe is None else recipe, current.get()
    engine_recipe, updates, group = build(recipe), outer.updates if outer else Updates(), None
    if (
        enabled
        and isinstance(recipe, DelayedScaling)
        and recipe.reduce_amax
        and _ranks.size(amax_reduction_group) > 1
    ):
        group = _ranks.handle(amax_reduction_group)
        updates.join(group, engine_recipe)
    token = current.set(
        Scope(bool(enabled), calibrating and not enabled, recipe, engine_recipe, group, updates)
    )
    # A scope inside a checkpoint is entered again when that is repeated.
    updates_at_exit = outer is None and enabled and not is_in_backward()
    try:
        yield
        if updates_at_exit:
            updates.missed_forward = not torch.is_grad_enabled()
        if updates_at_exit and torch.is_grad_enabled():
            updates.run("forward")
    except Exception as error:
        if updates_at_exit and torch.is_grad_enabled():
            updates.abandon("forward", error)
        raise
    finally:
        current.reset(token)
        if outer is None:
            updates.abandon("forward")


def fp8_autocast(
    enabled: bool = True,
    calibrating: bool = False,
    fp8_recipe: Recipe | None = None,
    fp8_group: _ranks.Group = None,
) -> AbstractContextManager[None]:
    """`autocast` under its earlier names."""
    return autocast(enabled, calibrating, fp8_recipe, fp8_group)


@overload
def is_fp8_available(return_reason: Literal[False] = False) -> bool: ...
@overload
def is_fp8_available(return_reason: Literal[True]) -> tuple[bool, str]: ...
def is_fp8_available(return_reason: bool = False) -> bool | tuple[bool, str]:
    """Every recipe runs on every backend, so this is false only if the chosen one is missing."""
    try:
        _backend.ensure_available()
    except Error as error:
        return (False, str(error)) if return_reason else False
    return (True, "") if return_reason else True


is_mxfp8_available = is_fp8_block_scaling_available = is_fp8_available
is_bf16_available = is_fp8_available


def is_nvfp4_available(return_reason: bool = False) -> bool | tuple[bool, str]:
    return (False, "samebits has no NVFP4") if return_reason else False
