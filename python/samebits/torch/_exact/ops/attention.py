"""`scaled_dot_product_attention`, on the kernels of our own layers."""

import math
from typing import Any

import torch
from torch import Tensor

from ...._errors import BadValue
from ..._attention_op import Arguments, attention
from .. import keys
from ..compose import Missing, composes
from . import padding
from .draws import draw_key


def _as_batch(x: Tensor, leading: Any) -> Tensor:
    """[batch, heads, rows, columns]"""
    x = x if x.ndim > 2 else x[None]
    return x.expand(*leading, *x.shape[-3:]).reshape(math.prod(leading), *x.shape[-3:])


@composes(above=True, widens=False, lays_out=True)
def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Any,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> Tensor:
    if not query.dtype == key.dtype == value.dtype:
        raise BadValue(
            f"attention: query, key and value are {query.dtype}, {key.dtype} and {value.dtype}"
        )
    if query.dtype == torch.float64:
        raise Missing("for torch.float64")
    if min(query.ndim, key.ndim, value.ndim) < 2 or not 0 <= dropout_p <= 1:
        raise BadValue("attention needs tensors of 2 dimensions or more, and dropout_p from 0 to 1")
    given = query, key, value
    leading = query.shape[:-3]
    if not leading == key.shape[:-3] == value.shape[:-3]:
        leading = torch.broadcast_shapes(*[each.shape[:-3] for each in given])
    q, k, v = (_as_batch(each, leading) for each in given)
    heads = max(each.shape[1] for each in (q, k, v))
    if not enable_gqa and any(each.shape[1] not in (1, heads) for each in (q, k, v)):
        raise BadValue("attention: the numbers of heads differ, which needs enable_gqa=True")
    groups = math.lcm(k.shape[1], v.shape[1])
    k, v = (
        it if it.shape[1] == groups else it.repeat_interleave(groups // it.shape[1], 1)
        for it in (k, v)
    )
    q = q.expand(-1, heads, -1, -1)

    if is_causal and attn_mask is not None:
        # Padding would move the diagonal, so the mask takes it in.
        is_later = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool, device=q.device).triu(1)
        attn_mask = torch.where(
            is_later, False if attn_mask.dtype == torch.bool else -math.inf, attn_mask
        )
        is_causal = False
    bias, mask, of_queries = None, None, None
    paddings: list[Any] = [None, None]
    if attn_mask is not None:
        laid = _as_batch(torch.atleast_2d(attn_mask), leading if attn_mask.ndim > 3 else [1])
        if laid.dtype == torch.bool:
            mask = is_hidden = ~laid
        else:
            # Models hide a key with the least number of its type.
            is_hidden = laid <= torch.finfo(laid.dtype).min
            bias = laid.masked_fill(is_hidden, -math.inf)
        if (found := padding.for_the_kernels(attn_mask, is_hidden)) is not None:
            paddings = [it.expand(len(q), x.shape[2]) for it, x in zip(found, (q, k), strict=True)]
        else:
            of_queries, of_keys = map(padding.Turn, padding.sides(is_hidden))
            q, k, v = of_queries(q, 2), of_keys(k, 2), of_keys(v, 2)
            bias, mask = (
                it if it is None else of_keys(of_queries(it, 2), 3) for it in (bias, mask)
            )
    arguments = Arguments(
        bias=bias,
        mask=mask,
        slopes=None,
        seed=draw_key() if dropout_p else None,
        query_padding=paddings[0],
        query_ends=None,
        query_starts=None,
        key_padding=paddings[1],
        key_ends=None,
        key_starts=None,
        query_format="bshd",
        key_format="bshd",
        before=-1,
        after=0 if is_causal else -1,
        bottom_right=False,
        is_causal=False,
        scale=scale,
        bias_type="post_scale_bias",
        needs_dbias=bias is not None and bias.requires_grad and torch.is_grad_enabled(),
        accumulate=keys.scope().accumulate,
        probability=dropout_p,
    )
    y = attention(*[each.transpose(1, 2) for each in (q, k, v)], *arguments).transpose(1, 2)
    if of_queries is not None:
        y = of_queries(y, 2, is_back=True).transpose(1, 2).contiguous().transpose(1, 2)
    y = y.contiguous() if query.is_contiguous() else y
    return y.view(*leading, *y.shape[1 + (max(each.ndim for each in given) == 2) :])
