"""Casts, block scaling, products and the loss, on any library's arrays."""

import functools
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ParamSpec, TypeAlias, TypeVar

from . import _native
from ._arrays import Call, type_name
from ._errors import BadType, whole

Array: TypeAlias = Any
"""A NumPy array, or a tensor with `__dlpack__`."""
Type: TypeAlias = Any
"""One of our names, such as `"bf16"` or `"e4m3"`, or a library's dtype."""
_P = ParamSpec("_P")
_R = TypeVar("_R")


@dataclass(frozen=True, eq=False)
class Quantized:
    """FP8 codes as bytes, and a grid with each block's scale: f32, or bytes for E8M0."""

    codes: Array
    scale: Array
    format: str = "e4m3"
    block: str = "tensor"


def without_gradient(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Makes a backward pass of PyTorch's through the function's results an error."""

    @functools.wraps(function)
    def guarded(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        tensor = getattr(sys.modules.get("torch"), "Tensor", ())
        for each in (*args, *kwargs.values()):
            if isinstance(each.codes if isinstance(each, Quantized) else each, tensor):
                from ._autograd import run

                results: _R = run(function, args, kwargs)
                return results
        return function(*args, **kwargs)

    return guarded


def exponent(log2_scale: Any) -> int:
    return whole("log2_scale", log2_scale, -(2**31), 2**31 - 1)


def codes_of(call: Call, codes: Array, format: Type | None) -> _native.Tensor:
    tensor = call.take(codes)
    return tensor if format is None else tensor.as_codes(type_name(format))


@without_gradient
def cast(
    x: Array,
    format: Type = "e4m3",
    overflow: str = "saturate",
    log2_scale: Any = 0,
    *,
    check_range: bool = True,
    backend: str | None = None,
) -> Array:
    """The FP8 codes of x · 2^log2_scale, as bytes. `overflow` may also be `"nonsaturating"`."""
    call = Call(x, backend)
    return call.give(
        _native.cast(
            call.take(x), type_name(format), overflow, exponent(log2_scale), bool(check_range)
        )
    )


@without_gradient
def decode(
    q: Array,
    format: Type | None = None,
    log2_scale: Any = 0,
    out: Type = "f32",
    *,
    check_range: bool = True,
    backend: str | None = None,
) -> Array:
    """The values of FP8 codes, times 2^log2_scale. Codes that are bytes need their `format`."""
    call = Call(q, backend)
    return call.give(
        _native.decode(
            codes_of(call, q, format), type_name(out), exponent(log2_scale), bool(check_range)
        )
    )


@without_gradient
def quantize(
    x: Array,
    format: Type = "e4m3",
    block: str = "tensor",
    scale_rule: str = "f32",
    *,
    backend: str | None = None,
) -> Quantized:
    """Scales each block by its own amax, and casts it.

    `block` is `"tensor"`, `"row"`, `"column"` or a size such as `"1x32"`. `scale_rule` is `"f32"`,
    `"pow2"`, `"e8m0-ceil"` or `"e8m0-floor"`. Leading dimensions count as rows.
    """
    call, format = Call(x, backend), type_name(format)
    codes, scale = _native.quantize(call.take(x), format, block, scale_rule)
    return Quantized(call.give(codes), call.give(scale), format, block)


@without_gradient
def dequantize(q: Quantized, out: Type = "f32", *, backend: str | None = None) -> Array:
    """Each code's value times its scale."""
    if not isinstance(q, Quantized):
        raise BadType(f"q is a {type(q).__name__}; expected a Quantized")
    call = Call(q.codes, backend)
    return call.give(
        _native.dequantize(
            codes_of(call, q.codes, q.format), call.take(q.scale), q.block, type_name(out)
        )
    )


@without_gradient
def gemm(
    a: Array | Quantized,
    b: Array | Quantized,
    bias: Array | None = None,
    accumulate: str = "f32",
    fast: bool = False,
    split_k: int = 1,
    out: Type = "f32",
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
    c: Array | None = None,
    backend: str | None = None,
) -> Array:
    """a · bᵀ + bias, for a of [..., M, K] and b of [..., N, K].

    `accumulate` is how products are added: `"f32"`, as on a `"hopper"`, `"ada"` or `"blackwell"`
    chip, or by a rule such as `"block=32,align=13,result=13,round=truncate"`.
    An operand that is transposed has K as its next to last dimension.
    """
    call = Call(a.codes if isinstance(a, Quantized) else a, backend)

    def side(operand: Array | Quantized, is_transposed: bool) -> "_native._Side":
        if not isinstance(operand, Quantized):
            return call.take(operand), None, "tensor", is_transposed
        codes = codes_of(call, operand.codes, operand.format)
        return codes, call.take(operand.scale), operand.block, is_transposed

    left, right = side(a, transpose_a), side(b, transpose_b)
    bias, c = call.take_optional(bias), call.take_optional(c)
    options = accumulate, bool(fast), whole("split_k", split_k, 1), type_name(out)
    return call.give(_native.gemm(left, right, bias, c, *options))


@without_gradient
def cross_entropy(
    logits: Array,
    target: Array,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
    ignore_index: int = -100,
    *,
    backend: str | None = None,
) -> tuple[Array, Array]:
    """The f32 loss of logits [..., V] against classes [...], and its gradient in their type.

    `reduction` may also be `"sum"` or `"none"`. A mean leaves out the ignored rows.
    """
    call = Call(logits, backend)
    values = call.take(logits)
    options = label_smoothing, reduction, whole("ignore_index", ignore_index, -(2**63))
    shard = _native.VocabularyShard(
        values, call.take(target), False, 0, [0, *values.shape][-1], *options
    )
    extremes = shard.range()
    sums = shard.sums(extremes)
    return call.give(shard.loss(extremes, sums)), call.give(shard.gradient(extremes, sums, None))
