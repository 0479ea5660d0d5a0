"""What TransformerEngine records as CUDA graphs runs eagerly here."""

from typing import Any

import torch

from ..recipe import Recipe
from ._autocast import autocast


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
    """Records no graph. It gives the callables back, and with `enabled` they run in FP8."""

    def prepared(each: Any) -> Any:
        if not (enabled or fp8_enabled):
            return each
        group = capturing.get("amax_reduction_group") or capturing.get("fp8_group")
        scope = autocast(recipe=recipe or fp8_recipe, amax_reduction_group=group)
        if not isinstance(each, torch.nn.Module):
            return scope(each)
        each.forward = scope(each.forward)
        return each

    return tuple(map(prepared, modules)) if isinstance(modules, tuple) else prepared(modules)
