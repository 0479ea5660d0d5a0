"""Gives optimizers, schedules and initialisers scalars that no C library decides."""

import ast
import functools
import inspect
import math
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from . import keys

_SCHEDULES = (
    "torch.optim.",
    "torch.nn.init",
    "transformers.optimization",
    "diffusers.optimization",
    "timm.scheduler.",
)
_FUNCTIONS = "cos", "erf", "exp", "log", "pow", "sin", "tanh"
_HELPER = "_samebits_scalar"

_rewritten: set[str] = set()


@functools.cache
def _precise() -> Any:
    """Not at import, which users of the layers alone would pay for."""
    import mpmath

    context = mpmath.MPContext()
    context.prec = 160
    return context


@functools.lru_cache(256)
def _correctly_rounded(name: str, *arguments: float) -> float:
    return float(getattr(_precise(), "power" if name == "pow" else name)(*arguments))


def scalar(name: str, *arguments: Any) -> Any:
    """`a ** b`, or a function of `math`. Python's own result settles the special cases."""
    usual = arguments[0] ** arguments[1] if name == "**" else getattr(math, name)(*arguments)
    if torch.compiler.is_compiling() or not isinstance(usual, float) or not keys.is_inside():
        return usual
    numbers = [float(each) for each in arguments]
    if usual == 0 or not all(map(math.isfinite, [usual, *numbers])):
        return usual
    return _correctly_rounded("pow" if name == "**" else name, *numbers)


class _Scalars(ast.NodeTransformer):
    def _through_helper(self, node: ast.expr, name: str, arguments: list[ast.expr]) -> ast.expr:
        call = ast.Call(ast.Name(_HELPER, ast.Load()), [ast.Constant(name), *arguments], [])
        return ast.fix_missing_locations(ast.copy_location(call, node))

    def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
        self.generic_visit(node)
        is_power = isinstance(node.op, ast.Pow)
        return self._through_helper(node, "**", [node.left, node.right]) if is_power else node

    def visit_Call(self, node: ast.Call) -> ast.expr:
        self.generic_visit(node)
        match node.func:
            case ast.Attribute(value=ast.Name(id="math"), attr=name) if name in _FUNCTIONS:
                return self._through_helper(node, name, node.args)
        return node


def _codes_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for each in code.co_consts:
        if isinstance(each, CodeType):
            yield from _codes_in(each)


def _place(code: CodeType) -> tuple[str, int]:
    return code.co_name, code.co_firstlineno


def _functions_in(owner: Any, module: str) -> Iterator[FunctionType]:
    """With the methods of the module's classes, and what decorators have wrapped."""
    for value in list(vars(owner).values()):
        if isinstance(value, type) and value.__module__ == module and value is not owner:
            yield from _functions_in(value, module)
        while isinstance(value, FunctionType | staticmethod | classmethod):
            if isinstance(value, FunctionType):
                yield value
            value = getattr(value, "__wrapped__", None)


def _rewrite(module: ModuleType) -> None:
    """Python has no hook for `**` on floats, so the functions are compiled again from source."""
    source = inspect.getsource(module) if not hasattr(module, "__path__") else ""
    if "**" not in source and "math." not in source:
        return
    tree = _Scalars().visit(ast.parse(source))
    codes = _codes_in(compile(tree, str(module.__file__), "exec", dont_inherit=True))
    new = {
        _place(code): code
        for code in codes
        if any(_HELPER in it.co_names for it in _codes_in(code))
    }
    vars(module)[_HELPER] = scalar
    for function in _functions_in(module, module.__name__):
        if function.__globals__ is vars(module):
            function.__code__ = new.get(_place(function.__code__), function.__code__)


def _rewrite_new_modules() -> None:
    for name in {name for name in list(sys.modules) if name.startswith(_SCHEDULES)} - _rewritten:
        _rewrite(sys.modules[name])
        _rewritten.add(name)


def _before_a_step(*unused: Any) -> None:
    if not torch.compiler.is_compiling() and keys.is_inside():
        _rewrite_new_modules()


def take_over() -> None:
    _rewrite_new_modules()
    register_optimizer_step_pre_hook(_before_a_step)
