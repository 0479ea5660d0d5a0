"""Losses, and the steps of a gradient scaler."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, softplus

from ...._arrays import is_queued
from ...._errors import BadValue
from ..compose import composes
from ..keys import by_pytorch

_NONE, _MEAN = 0, 1
loss = composes(above=True)


def _reduced(losses: Tensor, reduction: int, weight: Tensor | None = None) -> Tensor:
    losses = losses if weight is None else losses * weight
    return losses if reduction == _NONE else losses.mean() if reduction == _MEAN else losses.sum()


@loss
def mse_loss(self: Tensor, target: Tensor, reduction: int) -> Tensor:
    return _reduced((self - target).square(), reduction)


def _huber(gap: Tensor, delta: float) -> Tensor:
    return torch.where(gap < delta, 0.5 * gap.square(), delta * (gap - 0.5 * delta))


@loss
def huber_loss(self: Tensor, target: Tensor, reduction: int, delta: float) -> Tensor:
    if delta <= 0:
        raise BadValue(f"huber_loss: delta is {delta}; expected more than 0")
    return _reduced(_huber((self - target).abs(), delta), reduction)


@loss
def smooth_l1_loss(self: Tensor, target: Tensor, reduction: int, beta: float) -> Tensor:
    gap = (self - target).abs()
    return _reduced(_huber(gap, beta) / beta if beta else gap, reduction)


@loss
def soft_margin_loss(self: Tensor, target: Tensor, reduction: int) -> Tensor:
    return _reduced(softplus(-self * target), reduction)


@loss
def multi_margin_loss(
    self: Tensor, target: Tensor, p: int, margin: float, weight: Any, reduction: int
) -> Tensor:
    x, classes = torch.atleast_2d(self), target.reshape(-1, 1)
    losses = (margin - x.gather(1, classes) + x).relu().pow(p).scatter(1, classes, 0).mean(1)
    losses = losses if weight is None else losses * weight.flatten()[classes[:, 0]]
    return _reduced(losses if self.ndim > 1 else losses[0], reduction)


@loss
def binary_cross_entropy_with_logits(
    self: Tensor, target: Tensor, weight: Any, pos_weight: Any, reduction: int
) -> Tensor:
    logs = (
        logsigmoid(self)
        if pos_weight is None
        else logsigmoid(self) * ((pos_weight - 1) * target + 1)
    )
    return _reduced((1 - target) * self - logs, reduction, weight)


@composes()
def binary_cross_entropy(self: Tensor, target: Tensor, weight: Any, reduction: int) -> Tensor:
    if not ((self >= 0) & (self <= 1) & (target >= 0) & (target <= 1)).all():
        raise BadValue("binary_cross_entropy: all inputs and targets should be between 0 and 1")
    losses = (target - 1) * (-self).log1p().clamp_min(-100) - target * self.log().clamp_min(-100)
    return _reduced(losses, reduction, weight)


@composes()
def binary_cross_entropy_backward(
    grad_output: Tensor, self: Tensor, target: Tensor, weight: Any, reduction: int
) -> Tensor:
    slopes = grad_output * (self - target) / ((1 - self) * self).clamp_min(1e-12)
    return _reduced(slopes / self.numel() if reduction == _MEAN else slopes, _NONE, weight)


def _classes(
    x: Tensor, target: Tensor, weight: Any, ignore_index: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's class, whether it is ignored, and its weight."""
    if target.ndim > 1 or target.dtype not in (torch.int64, torch.uint8):
        raise BadValue(
            f"nll_loss: the target is {target.dtype} {list(target.shape)}; expected int64 [N]"
        )
    count, target = x.shape[-1], target.flatten().long()
    if (
        x.ndim > 2
        or len(target) != x.shape[:-1].numel()
        or (weight is not None and weight.shape != (count,))
    ):
        raise BadValue(
            f"nll_loss: {len(target)} targets, or the weights, do not fit {list(x.shape)}"
        )
    is_ignored = target == ignore_index
    classes = target.masked_fill(is_ignored, 0)
    # On our own device the next read reports it, which spares the host a wait.
    if not is_queued(x) and (outside := (classes < 0) | (classes >= count)).any():
        raise IndexError(f"Target {int(classes[outside][0])} is out of bounds.")
    weights = x.new_ones(len(target)) if weight is None else weight[classes]
    return classes[:, None], is_ignored, weights.masked_fill(is_ignored, 0)


@composes(widens=False)
def nll_loss_forward(
    self: Tensor, target: Tensor, weight: Any, reduction: int, ignore_index: int
) -> tuple[Tensor, Tensor]:
    classes, is_ignored, weights = _classes(self, target, weight, ignore_index)
    wide = torch.promote_types(self.dtype, torch.float32)
    chosen, weights = torch.atleast_2d(self).gather(1, classes)[:, 0].to(wide), weights.to(wide)
    losses, total = (-chosen * weights).masked_fill(is_ignored, 0), weights.sum()
    found = (
        losses.view(self.shape[:-1])
        if reduction == _NONE
        else losses.sum() / total
        if reduction == _MEAN
        else losses.sum()
    )
    return found.to(self.dtype), total


@composes(widens=False)
def nll_loss_backward(
    grad_output: Tensor,
    self: Tensor,
    target: Tensor,
    weight: Any,
    reduction: int,
    ignore_index: int,
    total_weight: Tensor,
) -> Tensor:
    classes, is_ignored, weights = _classes(self, target, weight, ignore_index)
    share = grad_output.to(total_weight.dtype) / (total_weight if reduction == _MEAN else 1)
    slopes = (weights * -share).masked_fill(is_ignored, 0).to(self.dtype)
    gradient = self.new_zeros(self.shape)
    by_pytorch(torch.atleast_2d(gradient).scatter_, 1, classes, slopes[:, None])
    return gradient


@composes(above=True, widens=False)
def nll_loss2d(self: Tensor, target: Tensor, weight: Any, reduction: int, ignore_index: int) -> Any:
    if target.shape != (len(self), *self.shape[2:]):
        raise BadValue(
            f"nll_loss: the input is {list(self.shape)}, and the targets are {list(target.shape)}"
        )
    found = torch.ops.aten.nll_loss(
        self.movedim(1, -1).flatten(0, -2), target.flatten(), weight, reduction, ignore_index
    )
    return found.view(target.shape) if reduction == _NONE else found


@composes(widens=False)
def _amp_foreach_non_finite_check_and_unscale_(
    self: list[Tensor], found_inf: Tensor, inv_scale: Tensor
) -> None:
    for gradient in self:
        found_inf.masked_fill_(~gradient.isfinite().all(), 1)
        gradient.mul_(inv_scale.reshape(()))


@composes(widens=False)
def _amp_update_scale_(
    self: Tensor,
    growth_tracker: Tensor,
    found_inf: Tensor,
    scale_growth_factor: float,
    scale_backoff_factor: float,
    growth_interval: int,
) -> Tensor:
    if found_inf.item():
        growth_tracker.zero_()
        return self.mul_(scale_backoff_factor)
    if growth_tracker.add_(1).item() == growth_interval:
        growth_tracker.zero_()
        grown = self * scale_growth_factor
        self.copy_(torch.where(grown.isfinite(), grown, self))
    return self
