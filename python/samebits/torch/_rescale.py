"""Many histories of delayed scaling at a time, which a card takes in one launch."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .. import _native
from .._arrays import Call, is_placed
from ._state_file import Direction, History


class Request(NamedTuple):
    history: History
    recipe: _native.Recipe
    amaxes: Tensor | None = None
    """With these it takes a step, and must have room for the recipe's length."""


def rescaled(direction: Direction, requests: Sequence[Request]) -> list[Tensor]:
    """For each, the next `History.whole` after a step, or else the multipliers that it gives."""
    by_device, results = defaultdict(list), {}
    for index, request in enumerate(requests):
        by_device[request.history.scale.device].append(index)
    for indices in by_device.values():
        own = [requests[index] for index in indices]
        first = own[0].history.scale
        call = Call(first, None if first.is_cuda or is_placed(first) else "cpu")
        histories = [
            (recipe, [call.take(it.scale), call.take(it.amaxes)], call.take_optional(amaxes))
            for it, recipe, amaxes in own
        ]
        sizes = [
            size
            for it, _, amaxes in own
            for size in (0 if amaxes is None else len(it.whole), len(it.scale))
        ]
        pieces = call.give(_native.rescale(direction, histories)).split(sizes)
        for place, index in enumerate(indices):
            results[index] = pieces[2 * place + (requests[index].amaxes is None)]
    return [results[index] for index in range(len(requests))]


def overwrite(histories: Sequence[History], results: Sequence[Tensor]) -> None:
    wholes = [each.whole for each in histories]
    if wholes and all(each.is_cuda for each in wholes):
        torch._foreach_copy_(wholes, list(results))
    else:
        for whole, result in zip(wholes, results, strict=True):
            whole.copy_(result)
