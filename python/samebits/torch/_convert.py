"""Makes a model's own linear layers and stacked experts multiply in FP8."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from types import MethodType
from typing import Any, ClassVar, TypeVar

import torch
from torch import nn
from torch.nn.utils import parametrize

from .._errors import BadType, BadValue, Unsupported, warn
from ..recipe import Recipe
from . import _autocast, _context, _op, _private, _stacks, _upstream, _watch
from ._attention import DotProductAttention
from ._context import Plan
from ._layers import Linear
from ._linear_op import UNSCOPED
from ._scaled import Scaled
from ._stack_products import StackProducts

M = TypeVar("M", bound=nn.Module)


@dataclass
class _Conversion:
    """What the layers of one call of `convert` share."""

    has_trained_in_a_scope: bool = False


def _watched(weight: torch.Tensor) -> torch.Tensor:
    """Before products take views of it, after which no watch can start."""
    is_trained = weight.requires_grad and torch.is_grad_enabled()
    if not (torch.compiler.is_compiling() or is_trained or _private.is_observed()):
        _watch.of(weight)
    return weight


class _Converted(Scaled):
    """It comes before a layer's own class, so the layer stays what it was to other libraries."""

    _original: ClassVar[type[Any]]

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        self._original.__init__(self, *arguments, **keywords)
        self._take_over(None, _Conversion())

    def _take_over(self, name: str | None, conversion: _Conversion) -> None:
        self._adopt(vars(self).pop("name", name))
        self._conversion = conversion

    def _plan_without_scope(self) -> Plan:
        return Plan("" if self._conversion.has_trained_in_a_scope else UNSCOPED)

    def _meet_scope(self, plan: Plan, has_gradients: bool) -> None:
        super()._meet_scope(plan, has_gradients)
        self._conversion.has_trained_in_a_scope |= has_gradients

    def reset_parameters(self, defer_init: bool = False) -> None:
        if hasattr(self._original, "reset_parameters"):
            self._original.reset_parameters(self)
        if "_scaling" in vars(self):
            self.set_extra_state(None)

    def extra_repr(self) -> str:
        return ", ".join(filter(None, [self._original.extra_repr(self), "converted"]))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _blank, (self._original,), self.__getstate__()  # type: ignore[no-untyped-call]


class _ConvertedLinear(_Converted, Linear):
    def _take_over(self, name: str | None, conversion: _Conversion) -> None:
        super()._take_over(name, conversion)
        self._add_products("")
        self._scaling.is_transposed = not isinstance(self, nn.Linear)

    def forward(  # type: ignore[override]
        self, input: torch.Tensor, is_first_microbatch: bool | None = None, **upstream: Any
    ) -> Any:
        if upstream:
            _upstream.check("forward", upstream)
        _op.check_input(input)
        weight = _watched(self.weight).T if self._scaling.is_transposed else self.weight
        return self._multiply(input, weight, self.bias, is_first_microbatch)


class _ConvertedExperts(_Converted):
    """It has a product for each expert of each stack."""

    def _take_over(self, name: str | None, conversion: _Conversion) -> None:
        super()._take_over(name, conversion)
        self._stack_sizes = {key: len(stack) for key, stack in _stacks.stacks_of(self).items()}
        experts = [(key, each) for key, size in self._stack_sizes.items() for each in range(size)]
        self._add_products(*[f"{key}_{each}_" for key, each in experts], experts=experts)

    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        if not torch.compiler.is_compiling():
            return self._forward_eagerly(*arguments, **keywords)
        if _context.ambient().is_exported or _private.is_compiling_one_graph():
            raise Unsupported(
                "converted experts do not work with fullgraph=True or torch.export; "
                "use plain torch.compile, or name them in convert's skip"
            )
        return torch.compiler.disable(self._forward_eagerly)(*arguments, **keywords)

    def _forward_eagerly(self, *arguments: Any, **keywords: Any) -> Any:
        def multiply(x: torch.Tensor, weight: Any, bias: Any, product: int) -> torch.Tensor:
            return self._multiply(x, weight, bias, None, product)

        owner, first, stacks = self.name or type(self).__name__, 0, []
        # A parametrized stack, as LoRA makes, must be the same tensor each time that it is read.
        with parametrize.cached():
            for name, size in self._stack_sizes.items():
                if len(stack := getattr(self, name)) > size:
                    raise BadValue(f"{owner}.{name} has more than the {size} converted experts")
                stacks.append((_watched(stack), first))
                first += size
            with StackProducts(owner, stacks, multiply):
                return _stacks.plain_forward(self._original)(self, *arguments, **keywords)


@functools.cache
def _converted(original: Any) -> type[_Converted]:
    base = _ConvertedLinear if _is_linear(original) else _ConvertedExperts
    return type(original.__name__, (base, original), {"_original": original})


def _blank(original: Any) -> _Converted:
    return object.__new__(_converted(original))


def _is_linear(kind: type[Any]) -> bool:
    return issubclass(kind, nn.Linear) or (
        kind.__name__ == "Conv1D" and kind.__module__.startswith("transformers.")
    )


def _is_plain(layer: Any, parent: nn.Module | None) -> bool:
    """Whether it computes nothing but its product, and is called for that."""
    kind, own = type(layer), vars(layer)
    # Accelerate's hooks wrap the method, and keep it under another name.
    method = own.get("_old_forward", own.get("forward"))
    has_own_forward = (method and getattr(method, "__func__", None) is not kind.forward) or (
        isinstance(layer, nn.Linear) and kind.forward is not nn.Linear.forward
    )
    if _is_linear(kind):
        is_ordinary = type(layer.weight) in (nn.Parameter, torch.Tensor) and hasattr(layer, "bias")
    else:
        is_ordinary = _stacks.can_be_followed(layer)
    is_ordinary &= kind.get_extra_state is nn.Module.get_extra_state
    return is_ordinary and not has_own_forward and not isinstance(parent, nn.MultiheadAttention)


def _convert_layer(layer: Any, path: str, conversion: _Conversion) -> None:
    kind: Any = type(layer)
    if parametrize.is_parametrized(layer):
        # PyTorch has made it a class of its own, and later goes back to that one's base.
        layer.__class__ = type(kind.__name__, (_converted(kind.__base__),), dict(vars(kind)))
    else:
        layer.__class__ = _converted(kind)
    if name := next((each for each in ("_old_forward", "forward") if each in vars(layer)), None):
        setattr(layer, name, MethodType(type(layer).forward, layer))
    layer._take_over(path or None, conversion)


def _avoid_fused_paths(model: nn.Module) -> None:
    """For inference, PyTorch's encoders read the weights, and would never call the layers."""
    for module in model.modules():
        is_encoder = isinstance(module, nn.TransformerEncoder | nn.TransformerEncoderLayer)
        if is_encoder and any(isinstance(part, _Converted) for part in module.modules()):
            is_whole = isinstance(module, nn.TransformerEncoder)
            setattr(module, "use_nested_tensor" if is_whole else "activation_relu_or_gelu", False)


def _is_skipped(skip: Callable[[str, nn.Module], bool], path: str, layer: nn.Module) -> bool:
    if _is_linear(type(layer)):
        return skip(path, layer)
    if isinstance(layer, Scaled | DotProductAttention) and not isinstance(layer, _ConvertedExperts):
        return False
    try:
        return skip(path, layer)
    except AttributeError as error:
        # It was written for linear layers, and asks for `in_features` or the like.
        warn(f"the experts {path} stay, since skip fails on them: {error}")
        return True


def _chosen(model: nn.Module, skip: Any) -> dict[nn.Module, str]:
    """The layers that are not skipped, with their first paths."""
    patterns = (
        [skip] if isinstance(skip, str) else [] if skip is None or callable(skip) else list(skip)
    )
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise BadType(f"skip is {skip!r}; expected names, or a function of a path and its layer")
    unused, chosen, skipped = set(patterns), {}, set()  # type: ignore[var-annotated]
    for path, layer in model.named_modules(remove_duplicate=False):
        is_known = _is_linear(type(layer)) or isinstance(layer, Scaled | DotProductAttention)
        if not (is_known or _stacks.holds_experts(layer, path)):
            continue
        matching = {pattern for pattern in patterns if fnmatchcase(f".{path}.", f"*.{pattern}.*")}
        unused -= matching
        if matching or (callable(skip) and _is_skipped(skip, path, layer)):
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
    """Makes the linear layers of `model` use FP8, and returns the model.

    These are each `nn.Linear`, each Hugging Face `Conv1D`, and the experts that a module holds in
    3-D parameters.

    With a `recipe` they need no scope, and neither do the model's `samebits.torch` modules. Without
    one, they use FP8 inside `autocast`. Debug configs know them by their paths.

    `skip` is a function of a path and its layer; or names and glob patterns, each of which leaves
    out what has it as a part of its path, such as `"lm_head"` or `"layers.0"`.
    """
    if not isinstance(model, nn.Module):
        raise BadType(f"the model is a {type(model).__name__}; expected an nn.Module")
    recipe = None if recipe is None else _autocast.checked(recipe)
    chosen, conversion = _chosen(model, skip), _Conversion()
    left = {
        layer: path
        for layer, path in chosen.items()
        if not isinstance(layer, Scaled | DotProductAttention)
        and not _is_plain(layer, model.get_submodule(path.rpartition(".")[0]) if path else None)
    }
    stay = f"do more than multiply, or are never called, so stay: {', '.join(left.values())}"
    if left and len(left) == len(chosen):
        raise Unsupported(f"no layer can be converted. These {stay}")
    for layer, path in chosen.items():
        if layer in left:
            continue
        if not isinstance(layer, Scaled | DotProductAttention):
            _convert_layer(layer, path, conversion)
        if recipe is not None:
            layer._use(recipe)  # type: ignore[operator]
    _avoid_fused_paths(model)
    if left:
        warn(f"these layers {stay}")
    return model
