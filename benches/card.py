"""Times attention and a TransformerLayer's step beside PyTorch's own, on a CUDA card.

    python benches/card.py [--size 4096]

It prints a row of JSON for each, as the step `targets` of `samebits check` has them. A value is
PyTorch's time over ours, from one run. Without a card, a small `--size` rehearses it on the host.
"""

import argparse
import contextlib
import json
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import samebits.torch as te
from samebits.recipe import DelayedScaling

Job = Callable[[], object]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ROUNDS, CALLS = 5, 3
DROPOUT = 0.1


def _speed(ours: Job, theirs: Job) -> float:
    """The two take turns, after a round that compiles and warms."""

    def turn(job: Job) -> float:
        start = time.perf_counter()
        for _ in range(CALLS):
            job()
        if DEVICE == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter() - start

    own, other = zip(*[(turn(ours), turn(theirs)) for _ in range(ROUNDS + 1)][1:], strict=True)
    return float(min(other) / min(own))


def _random(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device=DEVICE, requires_grad=True)


def _flash(q: Tensor, k: Tensor, v: Tensor, dropout: float = 0.0) -> Tensor:
    """Of [sequence, batch, heads, size]."""
    only_flash = sdpa_kernel(SDPBackend.FLASH_ATTENTION)
    with only_flash if DEVICE == "cuda" else contextlib.nullcontext():
        q, k, v = (each.permute(1, 2, 0, 3) for each in (q, k, v))
        y = functional.scaled_dot_product_attention(q, k, v, dropout_p=dropout, is_causal=True)
    return y.permute(2, 0, 1, 3).flatten(2)


def attention(size: int) -> float:
    heads, head = max(size // 128, 1), min(size, 128)
    qkv, ours = (
        [_random(size, 1, heads, head) for _ in range(3)],
        te.DotProductAttention(heads, head),
    )

    def passes(forward: Callable[..., Tensor]) -> Job:
        def both() -> object:
            with te.autocast(recipe=DelayedScaling(accumulate="hopper")):
                y = forward(*qkv)
            return torch.autograd.grad(y, qkv, y.detach())

        return both

    return _speed(passes(ours), passes(_flash))


class PlainLayer(nn.Module):
    """What `te.TransformerLayer` computes by default."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.proj = nn.Sequential(nn.Linear(width, width), nn.Dropout(DROPOUT))
        widen, narrow = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), widen, nn.GELU("tanh"), narrow, nn.Dropout(DROPOUT)
        )

    def forward(self, x: Tensor) -> Any:
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).unbind(2)
        x = x + self.proj(_flash(q, k, v, DROPOUT))
        return x + self.mlp(x)


def layer(size: int) -> float:
    x, heads, recipe = (
        _random(size // 2, 1, size),
        max(size // 128, 1),
        DelayedScaling(accumulate="hopper"),
    )
    ours = te.TransformerLayer(size, 4 * size, heads, params_dtype=torch.bfloat16, device=DEVICE)

    def step(model: nn.Module) -> Job:
        def both() -> None:
            model.zero_grad()
            with te.autocast(recipe=recipe):
                y = model(x)
            y.backward(x.detach())

        return both

    return _speed(step(ours), step(PlainLayer(size, heads).to(DEVICE, torch.bfloat16)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--size", type=int, default=4096, help="tokens of attention; the layer's width"
    )
    size = parser.parse_args().size
    for what, race, aim in [
        (f"causal bf16 attention over {size} tokens, of flash attention's speed", attention, 0.75),
        (f"an FP8 step of a TransformerLayer of {size}, of PyTorch's speed in bf16", layer, 1.0),
    ]:
        row = {"what": what, "value": race(size), "at_least": aim, "needs": None}
        print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
