"""Makes each of PyTorch's optimizers take one route, whichever form was asked for."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch

from ... import _scopes
from ..._arrays import is_placed
from . import keys
from .native import primitive
from .scalars import scalar

_ADAM_NUMBERS = "lr", "beta1", "beta2", "eps", "weight_decay"


def _adam(usual: Callable[..., Any], *lists: Any, **options: Any) -> Any:
    """The bits of PyTorch's steps, with three passes over memory for its eight."""
    if torch.compiler.is_compiling() or not keys.is_inside():
        return usual(*lists, **options)
    lr, beta1, beta2, eps, decay = numbers = [options[name] for name in _ADAM_NUMBERS]
    others = {name for name, value in options.items() if name not in _ADAM_NUMBERS and value}
    is_plain = others == {"decoupled_weight_decay"} or not (others or decay)
    is_single = all(
        each.dtype == torch.float32 and type(each) in (torch.Tensor, torch.nn.Parameter)
        for some in lists[:4]
        for each in some
    )
    if not (is_plain and is_single and all(isinstance(each, int | float) for each in numbers)):
        return usual(*lists, **options)
    for weight, gradient, first, second, step in zip(*lists[:4], lists[5], strict=True):
        count = step.add_(1).item()
        first.lerp_(gradient, 1 - beta1)
        primitive("samebits::second_moment", True)(second, gradient, beta2, 1 - beta2)
        rate = lr / (1 - scalar("**", beta1, count))
        correction = scalar("**", 1 - scalar("**", beta2, count), 0.5)
        primitive("samebits::adam_step", True)(
            weight, first, second, 1 - lr * decay, correction, eps, -rate
        )
        torch.autograd.graph.increment_version([weight, second])
    return None


def _one_by_one(
    single: Callable[..., Any], usual: Callable[..., Any], *lists: Any, **options: Any
) -> Any:
    """PyTorch picks the `foreach` and `fused` forms by device, and they round differently."""
    if torch.compiler.is_compiling() or not (keys.is_inside() or any(map(is_placed, lists[0]))):
        return usual(*lists, **options)
    # A gradient scaler leaves its work to a fused optimizer.
    if options.get("found_inf") is not None and options["found_inf"].any():
        return None
    if options.get("grad_scale") is not None:
        inverse = options["grad_scale"].double().reciprocal().float()
        for gradient in lists[1]:
            gradient.mul_(inverse.to(gradient.device))
    return single(*lists, **options | dict.fromkeys(options.keys() & {"found_inf", "grad_scale"}))


def take_over() -> None:
    _scopes.wrap(sys.modules["torch.optim.adam"], "_single_tensor_adam", _adam)
    for module in [it for name, it in list(sys.modules.items()) if name.startswith("torch.optim.")]:
        for name, single in list(vars(module).items()):
            if name.startswith("_single_tensor_"):
                forms = {name.replace("single_tensor", form) for form in ("multi_tensor", "fused")}
                for form in forms & vars(module).keys():
                    _scopes.wrap(module, form, functools.partial(_one_by_one, single))
