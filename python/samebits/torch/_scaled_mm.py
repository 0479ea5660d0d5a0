"""`torch._scaled_mm`, with block scales and any chip's sums."""

import torch

from .. import _native
from .._arrays import Call, type_name
from .._errors import BadValue, whole
from .._functions import without_gradient
from ._op import check_input

_BLOCKS = ("tensor", "row", "1x32", "1x128", "128x128", "1x64", "32x32")


def scale_grid(block: str, rows: int, depth: int) -> tuple[int, int]:
    if block in ("tensor", "row"):
        return 1 if block == "tensor" else rows, 1
    height, _, width = block.partition("x")
    if not (height.isdecimal() and width.isdecimal() and int(height) and int(width)):
        raise BadValue(f"block is {block!r}; expected tensor, row or a size such as 1x32")
    return -(-rows // int(height)), -(-depth // int(width))


def _is_swizzled(scale: torch.Tensor, rows: int, depth: int) -> bool:
    """Whether it is shaped as cuBLASLt's tiles of 32 x 16 are: flat, as torchao's, or stacked."""
    down, across = scale_grid("128x128", rows, depth)
    if scale.numel() != down * across * 512:
        return False
    if scale.ndim == 2:
        return scale.shape == (down * 32, across * 16) and scale.is_contiguous()
    return scale.ndim == 1 or scale.shape[-2:] == (32, 16) or scale.shape[-3:] == (32, 4, 4)


def _reading(
    name: str, scale: torch.Tensor, rows: int, depth: int, block: str | None
) -> tuple[str, torch.Tensor]:
    """The block, or `"swizzled"`, and the scales with K second. No shape is ever guessed at."""
    is_e8m0 = scale.element_size() == 1
    blocks = [block] if block else sorted(_BLOCKS, key=lambda each: is_e8m0 and each != "1x32")
    layouts = {"as it is": scale.reshape(-1, 1) if scale.ndim < 2 else scale}
    if name == "scale_b" and scale.ndim == 2 and scale.numel() > 1:
        layouts["transposed"] = scale.T
        if not is_e8m0 and scale.shape != (rows, 1):
            del layouts["as it is"]
    readings = {}
    for how, layout in layouts.items():
        # Blocks that have the same grid also cover the same elements.
        fitting = [each for each in blocks if layout.shape == scale_grid(each, rows, depth)]
        if fitting:
            readings[f"a grid for {fitting[0]}, {how}"] = fitting[0], layout
        tiles = scale if scale.ndim < 2 else layout
        if is_e8m0 and "1x32" in blocks and _is_swizzled(tiles, rows, depth):
            readings[f"swizzled, {how}"] = "swizzled", tiles
    usual = readings.get(f"a grid for {block or '1x32'}, as it is")
    if is_e8m0 and usual and scale.is_contiguous():
        return usual
    if len(readings) == 1:
        return next(iter(readings.values()))
    found = f"{name} is {list(scale.shape)}"
    if readings:
        raise BadValue(
            f"{found}, which is ambiguous: it could be {'; or '.join(readings)}. Flatten swizzled "
            "scales. For a grid, name block_b, and if it is E8M0 make it contiguous with N first"
        )
    order = -1 if name == "scale_b" and not is_e8m0 else 1
    shapes = ", ".join(
        f"{list(scale_grid(each, rows, depth)[::order])} for {each}" for each in blocks
    )
    raise BadValue(f"{found}; over {[rows, depth][::order]}, expected {shapes}")


def _side(
    call: Call, name: str, matrix: torch.Tensor, scale: torch.Tensor, block: str | None
) -> "_native._Side":
    """`matrix` is [rows, K]."""
    rows, depth = matrix.shape
    block, scale = _reading(name, scale, rows, depth, block)
    grid = call.take(scale)
    if block == "swizzled":
        block, grid = "1x32", _native.unswizzle(grid, scale_grid("1x32", rows, depth))
    if block == "tensor" and not matrix.is_contiguous() and matrix.T.is_contiguous():
        return call.take(matrix.T), grid, block, True
    return call.take(matrix), grid, block, False


@without_gradient
def scaled_mm(
    input: torch.Tensor,
    mat2: torch.Tensor,
    scale_a: torch.Tensor,
    scale_b: torch.Tensor,
    bias: torch.Tensor | None = None,
    scale_result: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
    *,
    accumulate: str = "f32",
    block_a: str | None = None,
    block_b: str | None = None,
    split_k: int = 1,
    backend: str | None = None,
) -> torch.Tensor:
    """input [M, K] @ mat2 [K, N] + bias, for FP8 operands with any strides. It has no gradient.

    A scale's shape tells its block: one value; [M, 1] and [1, N]; or a grid over its operand, for
    blocks of 1x128 or 128x128. E8M0 scales are for 1x32: [M, K/32] and [N, K/32], or in
    cuBLASLt's swizzled order, flat or in torchao's shape. A shape that could be read in two ways is
    an error. `block_a` and `block_b` name other blocks, with K second.

    The result has `out_dtype`, by default the input's. If that is FP8, it is first multiplied by
    `scale_result`, and saturates. `use_fast_accum` matters only under a chip's profile.
    """
    for tensor in (input, mat2, scale_a, scale_b):
        check_input(tensor)
    if input.ndim != 2 or mat2.ndim != 2 or input.shape[1] != mat2.shape[0]:
        raise BadValue(
            f"the operands are {list(input.shape)} and {list(mat2.shape)}; expected [M, K], [K, N]"
        )
    call, out_dtype = Call(input, backend), out_dtype or input.dtype
    a, b = (
        _side(call, "scale_a", input, scale_a, block_a),
        _side(call, "scale_b", mat2.T, scale_b, block_b),
    )
    fast = use_fast_accum and accumulate != "f32"
    out = "f32" if out_dtype.itemsize == 1 else type_name(out_dtype)
    product = _native.gemm(
        a, b, call.take_optional(bias), None, accumulate, fast, whole("split_k", split_k, 1), out
    )
    if out_dtype.itemsize == 1:
        multiplier = call.take(
            torch.ones((), dtype=torch.float32) if scale_result is None else scale_result
        )
        product = _native.cast_scaled(product, type_name(out_dtype), multiplier)
    result: torch.Tensor = call.give(product)
    return result if result.dtype == out_dtype else result.view(out_dtype)
