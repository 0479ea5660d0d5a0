"""Attention and rotary positions as textbooks have them, for f64."""

import torch


def attend(q, k, v, hidden=None, bias=0, scale=None, kept=1):
    """Over [sequence, batch, heads, size]. A query that sees no key gives zeros."""
    k, v = [x.repeat_interleave(q.shape[2] // x.shape[2], 2) for x in (k, v)]
    scores = torch.einsum("qbhd,kbhd->bhqk", q, k) * (scale or q.shape[-1] ** -0.5) + bias
    if hidden is not None:
        is_blind = hidden.all(-1, keepdim=True)
        scores, kept = scores.masked_fill(hidden & ~is_blind, -torch.inf), kept * ~is_blind
    return torch.einsum("bhqk,kbhd->qbhd", scores.softmax(-1) * kept, v).flatten(-2)


def distances(queries, keys, bottom_right=False):
    return torch.arange(queries)[:, None] + (keys - queries) * bottom_right - torch.arange(keys)


def rotate(x, angles, interleaved=False):
    angles, width = angles[: len(x)].to(x), angles.shape[-1]
    head = x[..., :width]
    if interleaved:
        other = torch.stack([-head[..., 1::2], head[..., ::2]], -1).flatten(-2)
    else:
        other = torch.cat([-head[..., width // 2 :], head[..., : width // 2]], -1)
    return torch.cat([head * angles.cos() + other * angles.sin(), x[..., width:]], -1)


def worst(found, expected):
    """Relative to the largest value."""
    assert found.shape == expected.shape
    return float(
        (found.detach().double() - expected.detach()).abs().max() / expected.detach().abs().max()
    )


def with_gradients(function, *inputs):
    inputs = [x.detach().requires_grad_() for x in inputs]
    y = function(*inputs)
    dy = torch.randn(y.shape, generator=torch.Generator().manual_seed(9), device="cpu")
    return [y, *torch.autograd.grad(y, inputs, dy.bfloat16().to(y))]


def assert_near(ours, plain, inputs, room=2e-5):
    found, expected = (
        with_gradients(ours, *inputs),
        with_gradients(plain, *[x.double() for x in inputs]),
    )
    errors = [worst(*pair) for pair in zip(found, expected, strict=True)]
    assert max(errors) <= room, errors
