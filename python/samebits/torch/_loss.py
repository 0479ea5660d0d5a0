"""Cross-entropy, over a vocabulary that ranks may share."""

import zlib
from collections.abc import Sequence
from typing import Any

import torch

from .. import _native
from .._arrays import Call, is_queued
from .._errors import BadValue
from . import _captures, _op, _private, _ranks

_STEP = "parallel_cross_entropy"


_OPTIONS = "float label_smoothing, str reduction, int ignore_index"


def _shaped(logits: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    """The targets, which may also come flat."""
    if logits.ndim == 0:
        raise BadValue("the logits are a scalar; expected [..., vocabulary]")
    rows = logits.shape[:-1]
    return target.reshape(rows) if target.shape == (rows.numel(),) else target


_Totals = tuple[Call, _native.VocabularyShard, _native.Tensor, _native.Tensor, tuple[int, int]]
"""The last is this rank's first class, and the size of the vocabulary."""


def _forward_alone(logits: torch.Tensor, target: torch.Tensor, options: Any) -> _Totals:
    target, call, place = _shaped(logits, target), Call(logits), (0, logits.shape[-1])
    shard = _native.VocabularyShard(
        call.take(logits), call.take(target), is_queued(logits), *place, *options
    )
    return call, shard, *shard.totals(), place


def _forward_on_ranks(
    logits: torch.Tensor, target: torch.Tensor, options: Any, group: _ranks.Group
) -> _Totals:
    def describe() -> tuple[int, object]:
        classes = _shaped(logits, target).cpu().long().contiguous().numpy()
        return logits.shape[-1], (logits.shape[:-1], zlib.crc32(classes.tobytes()), options)

    widths, problems = zip(*_ranks.gather(group, _STEP, describe), strict=True)
    place = sum(widths[: _ranks.rank(group)]), sum(widths)

    def start() -> tuple[Call, _native.VocabularyShard, torch.Tensor]:
        if len(set(problems)) > 1:
            raise BadValue(
                "the ranks differ in rows, targets or options; only the vocabulary may be divided"
            )
        call, classes = Call(logits), _shaped(logits, target)
        shard = _native.VocabularyShard(
            call.take(logits), call.take(classes), False, *place, *options
        )
        return call, shard, call.give(shard.range())

    call, shard, own_extremes = _ranks.together(group, _STEP, start)
    extremes = call.take(_ranks.reduce(own_extremes, "max", group))
    own_sums = _ranks.together(group, _STEP, lambda: call.give(shard.sums(extremes)))
    return call, shard, extremes, call.take(_ranks.reduce(own_sums, "sum", group)), place


def _forward(logits: torch.Tensor, target: torch.Tensor, group: str | None, *options: Any) -> Any:
    call, shard, extremes, sums, place = (
        _forward_alone(logits, target, options)
        if group is None
        else _forward_on_ranks(logits, target, options, _private.group_named(group))
    )
    if capture := _captures.current():
        capture.before[call.device.name] = call.device.raise_fault
    results = shard.loss(extremes, sums), extremes, sums
    return *map(call.give, results), torch.tensor(place, device="cpu")


def _forward_shapes(logits: torch.Tensor, target: torch.Tensor, group: Any, *options: Any) -> Any:
    losses = logits.new_empty(logits.shape[:-1], dtype=torch.float32)
    totals = [logits.new_empty(losses.numel(), width, dtype=torch.int64) for width in (2, 3)]
    place = logits.new_empty(2, dtype=torch.int64, device="cpu")
    return losses if options[1] == "none" else losses.new_empty(()), *totals, place


def _backward(logits: torch.Tensor, target: torch.Tensor, *rest: Any) -> Any:
    _op.check_allocated(logits)
    extremes, sums, place, incoming, *options = rest
    call, classes = Call(logits), _shaped(logits, target)
    shard = _native.VocabularyShard(
        call.take(logits), call.take(classes), is_queued(logits), *place.tolist(), *options
    )
    return call.give(shard.gradient(call.take(extremes), call.take(sums), call.take(incoming)))


_backward_op = _op.define(
    "cross_entropy_backward(Tensor logits, Tensor target, Tensor extremes, Tensor sums, "
    f"Tensor place, Tensor incoming, {_OPTIONS}) -> Tensor",
    _backward,
    lambda logits, *rest: logits.new_empty(logits.shape),
)


def _save(arguments: Sequence[Any], totals: Sequence[torch.Tensor]) -> Any:
    # A copy, since callers often reuse the memory of their targets.
    return [arguments[0], arguments[1].clone(), *totals], tuple(arguments[3:])


_cross_entropy = _op.differentiable(
    "cross_entropy",
    f"Tensor logits, Tensor target, str? group, {_OPTIONS}",
    4,
    _forward,
    _forward_shapes,
    _save,
    lambda saved, options, incoming: [_backward_op(*saved, incoming, *options)],
)


def parallel_cross_entropy(
    inp: torch.Tensor,
    target: torch.Tensor,
    label_smoothing: float = 0.0,
    reduce_loss: bool = False,
    dist_process_group: _ranks.Group = None,
    ignore_idx: int = -100,
    is_cg_capturable: bool = False,
    *,
    overwrite_input: bool = False,
) -> torch.Tensor:
    """The f32 loss of each row of [B, S, V] or [S, B, V], or their mean over rows not ignored.

    With a group, each rank has the next columns of the logits, of any width, and all the targets.
    Loss and gradient then have the bits of one process. The input is never overwritten.
    """
    _op.check_input(inp)
    _op.check_input(target)
    group = None if dist_process_group is None else dist_process_group.group_name
    reduction = "mean" if reduce_loss else "none"
    return _cross_entropy(inp, target, group, float(label_smoothing), reduction, ignore_idx)
