"""Norms other than LayerNorm, and the activations that are no kernels."""

from typing import Any

import torch
from torch import Tensor

from ...._errors import BadValue
from ..compose import composes, widened


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    """By channel."""
    for each in weight, bias:
        if each is not None and each.numel() != x.shape[1]:
            raise BadValue(f"there are {x.shape[1]} channels, and a parameter has {each.numel()}")
    shape = (-1, *[1] * (x.ndim - 2))
    x = x if weight is None else x * weight.reshape(shape)
    return x if bias is None else x + bias.reshape(shape)


def _centred(x: Tensor, dims: list[int]) -> tuple[Tensor, Tensor, Tensor]:
    """With the mean and the variance."""
    mean = x.mean(dims, keepdim=True)
    centred = x - mean
    return centred, mean, centred.square().mean(dims, keepdim=True)


@composes(above=True, widens=False)
def rms_norm(
    input: Tensor, normalized_shape: list[int], weight: Tensor | None, eps: float | None
) -> Tensor:
    shapes = [
        input.shape[-len(normalized_shape) :],
        normalized_shape if weight is None else weight.shape,
    ]
    if any(list(each) != normalized_shape for each in shapes):
        raise BadValue(f"rms_norm: the input or the weight does not end in {normalized_shape}")
    x, dims = widened(input), list(range(-len(normalized_shape), 0))
    y = (
        x
        * (
            x.square().mean(dims, keepdim=True) + (torch.finfo(x.dtype).eps if eps is None else eps)
        ).rsqrt()
    )
    return (y if weight is None else y * weight).to(input.dtype)


@composes(above=True, widens=False)
def native_group_norm(
    input: Tensor, weight: Any, bias: Any, N: int, C: int, HxW: int, group: int, eps: float
) -> tuple[Tensor, ...]:
    centred, mean, variance = _centred(widened(input).reshape(N, group, C // group * HxW), [2])
    factor = (variance + eps).rsqrt()
    y = _affine((centred * factor).view(input.shape), weight, bias)
    return y.to(input.dtype), mean[..., 0], factor[..., 0]


@composes("native_batch_norm _native_batch_norm_legit", above=True, widens=False)
def native_batch_norm(
    input: Tensor,
    weight: Any,
    bias: Any,
    training: bool,
    momentum: float,
    eps: float,
    running_mean: Any = None,
    running_var: Any = None,
) -> tuple[Tensor, ...]:
    x = widened(input)
    if not training:
        if running_mean is None or running_var is None:
            raise BadValue("batch_norm needs running_mean and running_var, unless it is training")
        y = _affine(_affine(x, None, -running_mean), (widened(running_var) + eps).rsqrt(), None)
        return _affine(y, weight, bias).to(input.dtype), x.new_empty(0), x.new_empty(0)
    centred, mean, variance = _centred(x, [0, *range(2, x.ndim)])
    factor, count = (variance + eps).rsqrt(), x.numel() // max(x.shape[1], 1)
    with torch.no_grad():
        for running, found in (running_mean, mean), (running_var, variance * count / (count - 1)):
            if running is not None and count:
                running.copy_(widened(running) * (1 - momentum) + found.flatten() * momentum)
    y = _affine(centred * factor, weight, bias)
    return y.to(input.dtype), mean.detach().flatten(), factor.detach().flatten()


@composes(above=True, widens=False)
def batch_norm(
    input: Tensor,
    weight: Any,
    bias: Any,
    running_mean: Any,
    running_var: Any,
    training: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> Tensor:
    if input.numel() == 0:
        return input * sum(each.sum() for each in (weight, bias) if each is not None)
    return native_batch_norm(
        input, weight, bias, training, momentum, eps, running_mean, running_var
    )[0]


@composes(above=True, widens=False)
def _weight_norm(v: Tensor, g: Tensor, dim: int) -> Tensor:
    return (v * (g / torch.norm_except_dim(widened(v), 2, dim))).to(v.dtype)


@composes(above=True)
def renorm(self: Tensor, p: float, dim: int, maxnorm: float) -> Tensor:
    if self.ndim < 2 or p <= 0 or maxnorm < 0:
        raise BadValue(
            "renorm needs 2 dimensions or more, a positive p, and a maxnorm of 0 or more"
        )
    norms = torch.linalg.vector_norm(
        self, p, [it for it in range(self.ndim) if it != dim % self.ndim], True
    )
    return self * torch.where(norms > maxnorm, maxnorm / (norms + 1e-7), 1.0)


@composes(above=True)
def glu(self: Tensor, dim: int) -> Tensor:
    values, gates = self.unflatten(dim, (2, self.size(dim) // 2)).unbind(dim % self.ndim)
    return values * gates.sigmoid()


@composes(above=True)
def log_sigmoid(self: Tensor) -> Tensor:
    return -torch.nn.functional.softplus(-self)


@composes()
def _prelu_kernel_backward(
    grad_output: Tensor, self: Tensor, weight: Tensor
) -> tuple[Tensor, Tensor]:
    return torch.where(self > 0, grad_output, grad_output * weight), torch.where(
        self > 0, 0.0, grad_output * self
    )
