"""Makes optimizers and schedules take one route, with scalars that no C library decides."""

import ast
import functools
import gc
import inspect
import math
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

import mpmath
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ... import _scopes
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

_precise = mpmath.MPContext()
_precise.prec = 160
_rewritten: set[str] = set()


@functools.lru_cache(256)
def _correctly_rounded(name: str, *arguments: float) -> float:
    return float(getattr(_precise, "power" if name == "pow" else name)(*arguments))


def _scalar(name: str, *arguments: Any) -> Any:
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


def _place(code: CodeType) -> tuple[str, str, int]:
    return code.co_filename, code.co_name, code.co_firstlineno


def _rewrite(modules: list[ModuleType]) -> None:
    """Python has no hook for `**` on floats, so their functions are compiled again from source."""
    new = {}
    for module in modules:
        source = inspect.getsource(module)
        if "**" in source or "math." in source:
            vars(module)[_HELPER] = _scalar
            tree = _Scalars().visit(ast.parse(source))
            for code in _codes_in(compile(tree, str(module.__file__), "exec", dont_inherit=True)):
                if any(_HELPER in each.co_names for each in _codes_in(code)):
                    new[_place(code)] = code
    for each in gc.get_objects():
        if type(each) is FunctionType and _place(each.__code__) in new:
            each.__code__ = new[_place(each.__code__)]


def _rewrite_new_modules(*unused: Any) -> None:
    if keys.is_inside():
        names = {name for name in list(sys.modules) if name.startswith(_SCHEDULES)} - _rewritten
        if names:
            _rewrite([sys.modules[name] for name in names])
            _rewritten.update(names)


def _one_by_one(
    single: Callable[..., Any], usual: Callable[..., Any], *lists: Any, **options: Any
) -> Any:
    """PyTorch picks the `foreach` and `fused` forms by device, and they round differently."""
    if torch.compiler.is_compiling() or not keys.is_inside():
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
    modules = {name: it for name, it in list(sys.modules.items()) if name.startswith(_SCHEDULES)}
    _rewrite(list(modules.values()))
    _rewritten.update(modules)
    register_optimizer_step_pre_hook(_rewrite_new_modules)
    for module in modules.values():
        for name, single in list(vars(module).items()):
            if name.startswith("_single_tensor_"):
                forms = {name.replace("single_tensor", form) for form in ("multi_tensor", "fused")}
                for form in forms & vars(module).keys():
                    _scopes.wrap(module, form, functools.partial(_one_by_one, single))
