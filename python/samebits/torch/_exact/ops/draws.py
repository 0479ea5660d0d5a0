"""Random ops. Each takes one key from PyTorch's generator on the CPU, whatever its device."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...._errors import BadValue
from ... import _captures, _seeds
from ..compose import Missing, composes, widened
from ..keys import by_pytorch, is_inside
from ..native import primitive
from ..scalars import scalar
from .sorting import order_of

drawing = composes(integers=True, widens=False)
_LARGEST = torch.iinfo(torch.int64).max


def draw_key(generator: torch.Generator | None = None) -> Tensor:
    if generator is not None and generator.device.type != "cpu":
        raise Missing(f"with a generator on {generator.device}; one on the CPU serves every device")
    return _seeds.drawn(
        lambda: by_pytorch(
            torch.empty((), dtype=torch.int64, device="cpu").random_, generator=generator
        )
    )


def _drawn(kind: str, like: Tensor, generator: Any) -> Tensor:
    """One for each element, which depends on the key and on its row-major position."""
    if not like.is_cuda:
        _captures.refuse("a random op on the host")
    shape = torch.empty((), dtype=torch.float32, device=like.device).expand(like.shape)
    key = _seeds.as_replayed(draw_key(generator))
    return primitive("samebits::draw")(shape, f"random_{kind}", key)


def _require(holds: Any, message: str) -> None:
    if not holds:
        raise BadValue(message)


def _spread(values: Tensor, like: Tensor, factor: Any, offset: Any) -> Tensor:
    _require(like.is_floating_point(), f"{like.dtype} cannot hold random floats")
    return (values.double() if like.dtype == torch.float64 else values) * factor + offset


@drawing
def uniform_(self: Tensor, from_: float, to: float, generator: Any) -> Tensor:
    _require(from_ <= to, f"uniform_ needs from <= to, and they are {from_} and {to}")
    if self.dtype == torch.float64:
        shares = (_drawn("bits", self, generator) & (2**53 - 1)).double() / 2**53
    else:
        shares = _drawn("uniform", self, generator)
    self.copy_(_spread(shares, self, to - from_, from_))
    # Rounding can reach the upper bound, which is not part of the range.
    return self.masked_fill_(self == to, from_)


@drawing
def normal_(self: Tensor, mean: float, std: float, generator: Any) -> Tensor:
    _require(std >= 0, f"normal expects std >= 0.0, but found std {std}")
    return self.copy_(_spread(_drawn("normal", self, generator), self, std, mean))


@drawing
def normal(mean: Any, std: Any, generator: Any) -> Tensor:
    _require(torch.as_tensor(std >= 0).all(), "normal expects all elements of std >= 0.0")
    like = mean + std
    return _spread(_drawn("normal", like, generator), like, widened(std), widened(mean)).to(
        like.dtype
    )


def truncated_normal(
    usual: Callable[..., Tensor],
    tensor: Tensor,
    mean: float,
    std: float,
    a: float,
    b: float,
    generator: Any = None,
) -> Tensor:
    """For `nn.init`, whose method differs between versions. Ours inverts the distribution."""
    if torch.compiler.is_compiling() or not is_inside() or tensor.is_meta:
        return usual(tensor, mean, std, a, b, generator=generator)
    _require(
        std > 0 and a <= b,
        f"trunc_normal_ needs std > 0 and a <= b, and they are {std}, {a} and {b}",
    )
    width = std * math.sqrt(2)
    low, high = (scalar("erf", (end - mean) / width) for end in (a, b))
    with torch.no_grad():
        # Odd multiples of 2^-24, so never -1 or 1, whose quantiles are infinite.
        shares = (
            torch.empty_like(tensor, dtype=torch.float32).uniform_(-1, 1, generator=generator)
            + 2**-24
        )
        values = (shares * ((high - low) / 2) + (high + low) / 2).erfinv() * width + mean
        return tensor.copy_(values.clamp(a, b))


@drawing
def log_normal_(self: Tensor, mean: float, std: float, generator: Any) -> Tensor:
    _require(std > 0, f"log_normal_ expects std > 0.0, but found std={std}")
    return self.copy_((_drawn("normal", self, generator) * std + mean).exp())


@drawing
def exponential_(self: Tensor, lambd: float, generator: Any) -> Tensor:
    _require(lambd > 0, f"exponential_ expects lambda > 0.0, but found lambda={lambd}")
    return self.copy_(_spread(_drawn("exponential", self, generator), self, 1 / lambd, 0))


@drawing
def geometric_(self: Tensor, p: float, generator: Any) -> Tensor:
    _require(0 < p < 1, f"geometric_ expects p to be in (0, 1), but got p={p}")
    rate = -torch.tensor(-p, dtype=torch.float32, device="cpu").log1p()
    return self.copy_((_drawn("exponential", self, generator) / rate).ceil())


@drawing
def cauchy_(self: Tensor, median: float, sigma: float, generator: Any) -> Tensor:
    _require(sigma > 0, f"cauchy_ expects sigma > 0.0, but found sigma={sigma}")
    slopes = ((_drawn("uniform", self, generator) - 0.5) * math.pi).tan()
    return self.copy_(_spread(slopes, self, sigma, median))


@drawing
def bernoulli_(self: Tensor, p: Any, generator: Any) -> Tensor:
    _require(torch.as_tensor((p >= 0) & (p <= 1)).all(), "bernoulli expects p to be in [0, 1]")
    return self.copy_(_drawn("uniform", self, generator) < widened(p))


@drawing
def bernoulli(self: Tensor, generator: Any) -> Tensor:
    return bernoulli_(torch.empty_like(self), self, generator)


@drawing
def random_(self: Tensor, generator: Any, from_: int = 0, to: int | None = None) -> Tensor:
    if self.is_floating_point():
        least, most = -_LARGEST, round(2 / torch.finfo(self.dtype).eps) if to is None else _LARGEST
    elif self.dtype == torch.bool:
        least, most = 0, 1
    else:
        least, most = torch.iinfo(self.dtype).min, torch.iinfo(self.dtype).max
    to = most + 1 if to is None else to
    _require(least <= from_ < to <= most + 1, f"{self.dtype} has no range from {from_} up to {to}")
    bits, count = _drawn("bits", self, generator), to - from_
    if count <= 2**63:
        return self.copy_(
            (bits & _LARGEST if count == 2**63 else (bits & _LARGEST) % count) + from_
        )
    while (outside := (bits < from_) | (bits > to - 1)).any():
        bits = torch.where(outside, _drawn("bits", self, generator), bits)
    return self.copy_(bits)


@drawing
def randperm(n: int, out: Tensor, generator: Any = None) -> Tensor:
    out.resize_(n)
    return out.copy_(order_of(_drawn("bits", out, generator), 0))


@composes()
def _standard_gamma(self: Tensor, generator: Any) -> Tensor:
    """By Marsaglia and Tsang's method. Each element takes its first successful round."""
    _require(
        ((self > 0) & (self < math.inf)).all(),
        "gamma needs concentrations that are positive and finite",
    )
    shape = self.float()
    d, found = torch.where(shape < 1, shape + 1, shape) - 1 / 3, torch.full_like(shape, -1)
    while (found < 0).any():
        x = _drawn("normal", self, generator)
        v = (1 + x * (9 * d).rsqrt()).pow(3)
        is_taken = -_drawn("exponential", self, generator) < x * x / 2 + d * (1 - v + v.log())
        found = torch.where((found < 0) & is_taken, d * v, found)
    found = torch.where(
        shape < 1, found * (-_drawn("exponential", self, generator) / shape).exp(), found
    )
    return found.clamp_min(torch.finfo(torch.float32).tiny).to(self.dtype)


@composes()
def _sample_dirichlet(self: Tensor, generator: Any) -> Tensor:
    gammas, limits = _standard_gamma(self, generator), torch.finfo(self.dtype)
    return (gammas / gammas.sum(-1, keepdim=True)).clamp(limits.tiny, 1 - limits.eps / 2)


@composes()
def multinomial(self: Tensor, num_samples: int, replacement: bool, generator: Any) -> Tensor:
    _require(
        self.ndim in (1, 2) and num_samples > 0, "multinomial needs 1 or 2 dimensions, and a sample"
    )
    is_valid = ((self >= 0) & (self < math.inf)).all() and (self > 0).any(-1).all()
    _require(
        is_valid, "probability tensor contains either `inf`, `nan` or element < 0, or is all zeros"
    )
    if not replacement or num_samples == 1:
        # The categories race, each with an exponential time at its own rate.
        return (self / _drawn("exponential", self, generator)).topk(num_samples).indices
    # Integer weights have exact running sums, which never fall.
    units = 2.0 ** (52 - self.shape[-1].bit_length())
    ends = (self / self.amax(-1, keepdim=True) * units).long().cumsum(-1)
    bits = _drawn("bits", ends[..., :1].expand(*self.shape[:-1], num_samples), generator)
    return torch.searchsorted(ends, (bits & _LARGEST) % ends[..., -1:], right=True)


@composes(widens=False, lays_out=True)
def native_dropout(input: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    if train is False:
        return input.clone(), torch.ones_like(input, dtype=torch.bool)
    kept = _drawn("uniform", input, None) >= p
    return torch.ops.aten.native_dropout_backward(input, kept, 0.0 if p == 1 else 1 / (1 - p)), kept


@composes(above=True, widens=False, lays_out=True)
def dropout(input: Tensor, p: float, train: bool) -> Tensor:
    _require(0 <= p <= 1, f"dropout probability has to be between 0 and 1, but got {p}")
    return torch.native_dropout(input, p, True)[0] if train and p else input


@composes(above=True, widens=False)
def dropout_(self: Tensor, p: float, train: bool) -> Tensor:
    return self.copy_(dropout(self, p, train)) if train and p else self
