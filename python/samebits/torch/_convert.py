"""Makes a model's own linear layers multiply in FP8."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, ClassVar, TypeVar, cast

import torch
from torch import nn

from .._errors import BadType, BadValue, warn
from ..recipe import Recipe
from . import _autocast, _op, _upstream
from ._attention import CoreAttention
from ._context import Plan
from ._layers import Linear
from ._linear_op import UNSCOPED
from ._scaled import Scaled

M = TypeVar("M", bound=nn.Module)


@dataclass
class _Conversion:
    """What the layers of one call of `convert` share."""

    has_trained_in_a_scope: bool = False


class _Converted(Linear):
    """It comes before a layer's own class, so the layer stays what it was to other libraries."""

    _original: ClassVar[type[Any]]

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        self._original.__init__(self, *arguments, **keywords)
        self._take_over(None, _Conversion())

    def _take_over(self, name: str | None, conversion: _Conversion) -> None:
        self._adopt(vars(self).pop("name", name))
        self._add_products("")
        self._scaling.is_transposed = not isinstance(self, nn.Linear)
        self._conversion = conversion

    def forward(  # type: ignore[override]
        self, input: torch.Tensor, is_first_microbatch: bool | None = None, **upstream: Any
    ) -> Any:
        _upstream.check("forward", upstream)
        _op.check_input(input)
        weight = self.weight.T if self._scaling.is_transposed else self.weight
        return self._multiply(input, weight, self.bias, is_first_microbatch)

    def _plan_without_scope(self) -> Plan:
        return Plan("" if self._conversion.has_trained_in_a_scope else UNSCOPED)

    def _meet_scope(self, plan: Plan, has_gradients: bool) -> None:
        super()._meet_scope(plan, has_gradients)
        self._conversion.has_trained_in_a_scope |= has_gradients

    def reset_parameters(self, defer_init: bool = False) -> None:
        self._original.reset_parameters(self)
        if "_scaling" in vars(self):
            self.set_extra_state(None)

    def extra_repr(self) -> str:
        return f"{self._original.extra_repr(self)}, converted"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _blank, (self._original,), self.__getstate__()  # type: ignore[no-untyped-call]


@functools.cache
def _converted(original: Any) -> type[_Converted]:
    return type(original.__name__, (_Converted, original), {"_original": original})


def _blank(original: Any) -> _Converted:
    return object.__new__(_converted(original))


def _is_linear(module: nn.Module) -> bool:
    kind = type(module)
    return isinstance(module, nn.Linear) or (
        kind.__name__ == "Conv1D" and kind.__module__.startswith("transformers.")
    )


def _is_plain(layer: nn.Module, parent: nn.Module | None) -> bool:
    """Whether it computes nothing but its product, and is called for that."""
    has_own_forward = "forward" in vars(layer) or (
        isinstance(layer, nn.Linear) and type(layer).forward is not nn.Linear.forward
    )
    is_ordinary = (
        type(layer._parameters.get("weight")) is nn.Parameter and "bias" in layer._parameters
    )
    is_ordinary &= type(layer).get_extra_state is nn.Module.get_extra_state
    return is_ordinary and not has_own_forward and not isinstance(parent, nn.MultiheadAttention)


def _chosen(model: nn.Module, skip: Any) -> dict[nn.Module, str]:
    """The layers that are not skipped, with their first paths."""
    patterns = (
        [skip] if isinstance(skip, str) else [] if skip is None or callable(skip) else list(skip)
    )
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise BadType(f"skip is {skip!r}; expected names, or a function of a path and its layer")
    unused, chosen, skipped = set(patterns), {}, set()  # type: ignore[var-annotated]
    for path, layer in model.named_modules(remove_duplicate=False):
        if not (_is_linear(layer) or isinstance(layer, Scaled | CoreAttention)):
            continue
        matching = {pattern for pattern in patterns if fnmatchcase(f".{path}.", f"*.{pattern}.*")}
        unused -= matching
        if matching or (callable(skip) and _is_linear(layer) and skip(path, layer)):
            skipped.add(layer)
        chosen.setdefault(layer, path)
    if unused:
        raise BadValue(f"skip matches no linear layer: {', '.join(sorted(unused))}")
    return {layer: path for layer, path in chosen.items() if layer not in skipped}


def convert(
    model: M,
    skip: str | Iterable[str] | Callable[[str, nn.Module], bool] | None = None,
    recipe: Recipe | None = None,
) -> M:
    """Makes each `nn.Linear` and Hugging Face `Conv1D` of `model` use FP8, and returns the model.

    With a `recipe` they need no scope, and neither do the model's `samebits.torch` modules. Without
    one, they use FP8 inside `autocast`. Debug configs know them by their paths.

    `skip` is a function of a path and its layer; or names and glob patterns, each of which leaves
    out what has it as a part of its path, such as `"lm_head"` or `"layers.0"`.
    """
    if not isinstance(model, nn.Module):
        raise BadType(f"the model is a {type(model).__name__}; expected an nn.Module")
    recipe = None if recipe is None else _autocast.checked(recipe)
    conversion, left = _Conversion(), []
    for layer, path in _chosen(model, skip).items():
        if not isinstance(layer, Scaled | CoreAttention):
            parent = model.get_submodule(path.rpartition(".")[0]) if path else None
            if not _is_plain(layer, parent):
                left.append(path)
                continue
            layer.__class__ = _converted(cast(Any, type(layer)))
            layer._take_over(path or None, conversion)  # type: ignore[operator]
            if isinstance(parent, nn.TransformerEncoderLayer):
                # Its fused path for inference reads the weights, and would never call the layers.
                parent.activation_relu_or_gelu = 0
        if recipe is not None:
            layer._use(recipe)  # type: ignore[operator]
    if left:
        warn(f"these layers do more than multiply, or are never called, so stay: {', '.join(left)}")
    return model
