"""TransformerEngine's `make_graphed_callables`."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch

from .. import _cards
from .._errors import BadValue, warn
from ..recipe import Recipe
from . import _context, _private
from ._autocast import autocast
from ._graphed import Graphed


class _Prepared:
    """A function in its scope, if it has one. A copy of it has no graphs."""

    def __init__(self, function: Callable[..., Any], scope: dict[str, Any] | None) -> None:
        self.__wrapped__ = self._run = function
        self._scope = scope

    def __reduce__(self) -> Any:
        return _Prepared, (self.__wrapped__, self._scope)

    def _entered(self) -> Any:
        return contextlib.nullcontext() if self._scope is None else autocast(**self._scope)

    def record(self, owner: Any, sample: Any, warm_ups: int) -> None:
        modules = list(owner.modules()) if isinstance(owner, torch.nn.Module) else []
        try:
            with self._entered():
                self._run = Graphed(self.__wrapped__, modules, sample, warm_ups)
        except RuntimeError as error:
            warn(f"make_graphed_callables leaves a callable without a graph: {error}")

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        with self._entered():
            return self._run(*arguments, **keywords)


def make_graphed_callables(
    modules: Any,
    sample_args: Any,
    num_warmup_iters: int = 3,
    allow_unused_input: bool = False,
    sample_kwargs: Any = None,
    *,
    enabled: bool = False,
    recipe: Recipe | None = None,
    fp8_enabled: bool = False,
    fp8_recipe: Recipe | None = None,
    **capturing: Any,
) -> Any:
    """Records each callable's forward and backward pass as CUDA graphs. With `enabled`, in FP8.

    Bits stay those of ordinary calls. A call that differs from the sample in a shape, an argument
    or a mode runs without the graphs, and so does a callable whose samples are not on a CUDA card.
    """
    group, scope = capturing.get("amax_reduction_group") or capturing.get("fp8_group"), None
    if enabled or fp8_enabled:
        scope = {"recipe": recipe or fp8_recipe, "amax_reduction_group": group}

    def prepared(each: Any, arguments: Any, keywords: Any) -> Any:
        sample = tuple(arguments), dict(keywords or {})
        tensors = [it for it in _private.flatten(sample)[0] if isinstance(it, torch.Tensor)]
        is_on_card = any(_cards.of(it) is not None for it in tensors)
        if not (is_on_card or scope):
            return each
        is_module = isinstance(each, torch.nn.Module)
        function = _Prepared(each.forward if is_module else each, scope)
        if is_on_card:
            _context.follow_work()
            function.record(each, sample, num_warmup_iters)
        if not is_module:
            return function
        each.forward = function
        return each

    if not isinstance(modules, tuple):
        return prepared(modules, sample_args, sample_kwargs)
    keywords = sample_kwargs or [None] * len(sample_args)
    if len(sample_args) < len(modules) or len(keywords) < len(modules):
        raise BadValue(f"there are {len(modules)} callables, and samples for fewer")
    return tuple(map(prepared, modules, sample_args, keywords))
