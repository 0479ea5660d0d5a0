"""Finds the modules that hold all experts' weights in 3-D parameters, or *stacks*."""

import dis
import inspect
import re
from collections.abc import Callable
from types import CodeType
from typing import Any

import torch
from torch import nn

from ._stack_products import PRODUCTS

_TYPES = torch.float32, torch.bfloat16, torch.float16
_OPERATORS = {"@", "BINARY_MATRIX_MULTIPLY"}
"""`@` in the bytecode of later Pythons, and of 3.10."""
_HIDDEN = {"einsum", "checkpoint"}
"""What multiplies, or does so again in the backward pass, where we do not see it."""


def _own_tensors(module: nn.Module) -> dict[str, Any]:
    names = [*module._parameters, *getattr(module, "parametrizations", ())]
    return {name: it for name in names if (it := getattr(module, name)) is not None}


def stacks_of(module: nn.Module) -> dict[str, torch.Tensor]:
    """A parameter of [experts, 1, outputs] is a bias."""
    tensors = _own_tensors(module).items()
    return {name: it for name, it in tensors if it.ndim >= 3 and min(it.shape[-2:]) > 1}


def holds_experts(module: nn.Module, path: str) -> bool:
    """By its names, since convolutions and position embeddings have 3-D parameters too."""
    kind = type(module).__name__
    names = kind, path.rpartition(".")[2], *vars(module)
    if not any(re.search("expert|moe$", name.lower()) for name in names):
        return False
    if isinstance(module, nn.modules.conv._ConvNd | nn.utils.parametrize.ParametrizationList):
        return False
    # DBRX joins its experts' rows. Such a module cannot be converted, but must be named.
    matrices = sum(each.ndim == 2 for each in _own_tensors(module).values())
    return bool(stacks_of(module)) or (matrices > 1 and "Expert" in kind)


def plain_forward(kind: type[Any]) -> Callable[..., Any]:
    """The class's own, without the wrapper in which transformers chooses an implementation."""
    forward: Any = kind.forward
    while getattr(forward, "__globals__", {}).get("__name__") == "transformers.integrations.moe":
        forward = forward.__wrapped__
    return forward  # type: ignore[no-any-return]


def _words(code: CodeType) -> set[str]:
    words = {word for it in dis.get_instructions(code) for word in (it.opname, it.argrepr)}
    inner = [_words(each) for each in code.co_consts if isinstance(each, CodeType)]
    return words.union(code.co_names, *inner)


def can_be_followed(module: nn.Module) -> bool:
    """Whether its `forward` reads ordinary stacks, and has products that we know.

    Its arguments are unknown, so it cannot be tried. What this overlooks is told as it runs.
    """
    stacks = stacks_of(module)
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    words = _words(code) if code else set()
    are_ordinary = all(
        type(each) in (nn.Parameter, torch.Tensor) and each.ndim == 3 and each.dtype in _TYPES
        for each in stacks.values()
    )
    multiplies = words & (PRODUCTS | _OPERATORS) and not words & _HIDDEN
    return bool(stacks and are_ordinary and multiplies) and stacks.keys() <= words
