"""Follows stacked weights through a module's own `forward`, and takes over their products."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._errors import warn

PRODUCTS = {"linear", "matmul", "__matmul__", "mm", "bmm"}
_SAME_WEIGHTS = set("T mT t transpose contiguous to type_as float bfloat16 half".split())

Multiply: TypeAlias = Callable[[Tensor, Tensor, Tensor | None, int], Tensor]
"""It takes an input, a weight of [outputs, inputs], a bias, and the number of the product."""


class _Weights(NamedTuple):
    tensor: Tensor
    """A stack, or one expert's matrix. It is held so that no other tensor gets its id."""
    product: int
    """That of its first expert."""


def _name(function: Any) -> str:
    name = getattr(function, "__name__", "")
    return str(getattr(function.__self__, "__name__", name) if name == "__get__" else name)


def _is_one_index(index: object) -> bool:
    if isinstance(index, Tensor):
        return index.ndim == 0 and index.dtype in (torch.int32, torch.int64)
    return hasattr(index, "__index__") and not getattr(index, "ndim", 0) and type(index) is not bool


class StackProducts(TorchFunctionMode):
    """For one forward pass. All else that the module computes stays its own."""

    def __init__(self, owner: str, stacks: Sequence[tuple[Tensor, int]], multiply: Multiply):
        super().__init__()
        self._owner, self._multiply = owner, multiply
        self._known = {id(stack): _Weights(stack, first) for stack, first in stacks}
        self._unbound: dict[tuple[int, bool], tuple[Tensor, ...]] = {}

    def _experts(self, stack: Tensor) -> tuple[Tensor, ...]:
        """From one `unbind`: the gradient of each indexing would be as large as the stack."""
        key = id(stack), torch.is_grad_enabled()
        if key not in self._unbound:
            self._unbound[key] = stack.unbind()
            for product, each in enumerate(self._unbound[key], self._known[id(stack)].product):
                self._known[id(each)] = _Weights(each, product)
        return self._unbound[key]

    def _linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
        if id(weight) not in self._known or weight.ndim != 2:
            return None
        return self._multiply(input, weight, bias, self._known[id(weight)].product)

    def _matmul(self, x: Tensor, weight: Tensor) -> Tensor | None:
        if id(weight) not in self._known or (weight.ndim == 3 and x.ndim not in (2, 3)):
            return None
        if weight.ndim == 2:
            return self._multiply(x, weight.T, None, self._known[id(weight)].product)
        pairs = zip(x.expand(len(weight), -1, -1).unbind(), self._experts(weight), strict=True)
        return torch.stack([self._matmul(*pair) for pair in pairs])  # type: ignore[misc]

    def _taken_over(self, name: str, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
        """The result, or `None` if PyTorch is to compute it."""
        if name == "linear":
            return self._linear(*arguments, **keywords)
        if keywords:
            return None
        first, *rest = arguments
        if name in PRODUCTS:
            return self._matmul(first, *rest) if len(rest) == 1 else None
        if id(first) not in self._known or first.ndim != 3:
            return None
        if name == "__getitem__" and _is_one_index(rest[0]):
            return self._experts(first)[operator.index(rest[0])]
        return self._experts(first) if name == "unbind" and rest in ([], [0]) else None

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        lists = [it if isinstance(it, list | tuple) else [it] for it in (*args, *kwargs.values())]
        if not any(id(each) in self._known for given in lists for each in given):
            return func(*args, **kwargs)
        name = _name(func)
        if (result := self._taken_over(name, args, kwargs)) is not None:
            return result
        result = func(*args, **kwargs)
        source = self._known.get(id(args[0])) if args else None
        if name in _SAME_WEIGHTS:
            if source is None:
                return result
            if result.ndim == 2 or not self._moves_experts(name, [*args[1:], *kwargs.values()]):
                self._known[id(result)] = _Weights(result, source.product)
                return result
        results = result if isinstance(result, list | tuple) else [result]
        if any(isinstance(each, Tensor) for each in results) and not name.startswith("new_"):
            warn(f"{self._owner} gives its experts' weights to `{name}`, which does not use FP8")
        return result

    @staticmethod
    def _moves_experts(name: str, arguments: Sequence[Any]) -> bool:
        return name == "T" or (name == "transpose" and any(dim % 3 == 0 for dim in arguments))
