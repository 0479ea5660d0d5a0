"""`torch.autocast` with CUDA's list of ops on every device. PyTorch has a list for each."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._arrays import PLACED
from . import keys
from .keys import Op
from .refusal import tensors_in

_NARROW = """
    _convolution addbmm addmm addmv addr baddbmm bmm chain_matmul conv1d conv2d conv3d conv_tbc
    conv_transpose1d conv_transpose2d conv_transpose3d convolution einsum gru_cell linalg_multi_dot
    linalg_vecdot lstm_cell matmul mm mv prelu rnn_relu_cell rnn_tanh_cell
    scaled_dot_product_attention
    """.split()
_SINGLE = """
    acos asin binary_cross_entropy binary_cross_entropy_with_logits cdist cosh cosine_embedding_loss
    cosine_similarity dist erfinv exp expm1 frobenius_norm group_norm hinge_embedding_loss
    huber_loss kl_div l1_loss layer_norm log log10 log1p log2 logsumexp margin_ranking_loss mse_loss
    multi_margin_loss native_layer_norm nll_loss nll_loss2d pdist poisson_nll_loss pow reciprocal
    renorm rms_norm rsqrt sinh smooth_l1_loss soft_margin_loss softplus tan triplet_margin_loss
    cumprod cumsum linalg_vector_norm log_softmax norm prod softmax sum cross_entropy_loss
    _upsample_bicubic2d_aa _upsample_bilinear2d_aa _upsample_nearest_exact1d
    _upsample_nearest_exact2d _upsample_nearest_exact3d upsample_bicubic2d upsample_bilinear2d
    upsample_linear1d upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_trilinear3d
    """.split()
_WIDEST = """
    addcdiv addcmul atan2 bilinear cross dot grid_sampler index_put scatter_add tensordot vdot
    """.split()
_LISTED = {*_NARROW, *_SINGLE, *_WIDEST}
_AS_WITHOUT = "linear", "cat", "stack"
"""Their results are the same under either list."""


def _is_eligible(value: Any) -> bool:
    return (
        isinstance(value, Tensor)
        and value.dtype in (torch.float32, torch.bfloat16, torch.float16)
        and value.device.type in ("cpu", "cuda", PLACED)
        and torch.is_autocast_enabled(value.device.type)
    )


def _cast(value: Any, dtype: torch.dtype) -> Any:
    if isinstance(value, list | tuple):
        return [_cast(each, dtype) for each in value]
    return value.to(dtype) if _is_eligible(value) else value


def _run(op: Op, /, *arguments: Any, **keywords: Any) -> Any:
    name, eligible = keys.name_of(op), list(filter(_is_eligible, tensors_in(*arguments)))
    if eligible and name in _LISTED:
        narrow = torch.get_autocast_dtype(eligible[0].device.type)
        is_narrow = name in _NARROW or (
            name in _WIDEST and {it.dtype for it in eligible} == {narrow}
        )
        arguments = _cast(arguments, narrow if is_narrow else torch.float32)
    with keys.without_autocast():
        return op(*arguments, **keywords)


def kernel(op: Op) -> Callable[..., Any] | None:
    """What the op does while autocast is on, if this list or one of PyTorch's has it."""
    name = keys.name_of(op)
    if keys.outs_of(op) or name in _AS_WITHOUT:
        return None
    if name in _LISTED or keys.has_kernel(op, "AutocastCPU", "AutocastCUDA"):
        return functools.partial(_run, op)
    return None
