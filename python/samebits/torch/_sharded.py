"""MXFP8 for a shard: the flat positions from `start_offset` of a matrix of h x w."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from .. import _autograd, _native
from .._arrays import Call, is_dtensor, type_name
from .._errors import BadType, BadValue, whole


def _place(h: int, w: int, start_offset: int) -> tuple[tuple[int, int], int]:
    return (whole("h", h), whole("w", w)), whole("start_offset", start_offset)


def _write(
    call: Call,
    function: str,
    inputs: Sequence[torch.Tensor],
    outputs: Sequence[torch.Tensor],
    results: Sequence[_native.Tensor],
) -> None:
    """Writes all of them, or none."""
    needy = _autograd.sources(function, inputs)
    names = [result.dtype for result in results]
    given = [call.give(result) for result in results]
    for out, result, name in zip(outputs, given, names, strict=True):
        if is_dtensor(out):
            raise BadType("an output is a DTensor; pass its to_local()")
        if out.shape != result.shape:
            raise BadValue(f"an output is {list(out.shape)}; expected {list(result.shape)}")
        if out.dtype != result.dtype and type_name(out.dtype) != name:
            raise BadType(f"an output is {out.dtype}; expected {result.dtype}")
    for out, result in zip(outputs, given, strict=True):
        out.detach().copy_(result.view(out.dtype))
        _autograd.mark_memory(function, out, needy)


def mxfp8_scaling_compute_partial_amax(
    input: torch.Tensor,
    amax_rowwise: torch.Tensor,
    amax_colwise: torch.Tensor,
    h: int,
    w: int,
    start_offset: int,
) -> None:
    """Overwrites every block's amax in the padded arrays, counting what the shard lacks as 0.

    They have the shard's type. Their padding rows are left as they are, so start from zeros.
    """
    call, outputs = Call(input), (amax_rowwise, amax_colwise)
    arrays = call.take(amax_rowwise), call.take(amax_colwise)
    results = _native.partial_amax(call.take(input), *arrays, *_place(h, w, start_offset))
    _write(call, "mxfp8_scaling_compute_partial_amax", [input], outputs, results)


def multi_tensor_compute_scale_inv_e8m0(
    chunk_size: int, noop_flag: torch.Tensor | None, tensor_lists: Sequence[Sequence[torch.Tensor]]
) -> None:
    """For `[amaxes, outputs]`, writes the E8M0 scale of every entry, padding included."""
    if len(tensor_lists) != 2 or len(tensor_lists[0]) != len(tensor_lists[1]):
        raise BadValue("expected [amaxes, outputs], two lists of one length")
    amaxes, outputs = tensor_lists
    if amaxes and not (noop_flag is not None and noop_flag.any()):
        call = Call(amaxes[0])
        results = [_native.e8m0_scales(call.take(amax)) for amax in amaxes]
        _write(call, "multi_tensor_compute_scale_inv_e8m0", amaxes, outputs, results)


def multi_tensor_applier(
    op: Callable[..., Any],
    noop_flag_buffer: torch.Tensor | None,
    tensor_lists: Sequence[Sequence[torch.Tensor]],
    *args: Any,
) -> Any:
    """Calls `op` as TransformerEngine does. The chunk size that it passes has no effect here."""
    return op(65536, noop_flag_buffer, tensor_lists, *args)


def mxfp8_scaling_partial_cast(
    input: torch.Tensor,
    output_rowwise: torch.Tensor,
    output_colwise: torch.Tensor,
    scale_inv_rowwise: torch.Tensor,
    scale_inv_colwise: torch.Tensor,
    h: int,
    w: int,
    start_offset: int,
) -> None:
    """Writes the shard's E4M3 codes under each array of scales, both in the shard's own order."""
    call, outputs = Call(input), (output_rowwise, output_colwise)
    scales = call.take(scale_inv_rowwise), call.take(scale_inv_colwise)
    results = _native.partial_cast(call.take(input), *scales, *_place(h, w, start_offset))
    _write(call, "mxfp8_scaling_partial_cast", [input], outputs, results)
