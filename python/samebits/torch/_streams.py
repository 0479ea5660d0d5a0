"""Orders the uses of tensors that we keep between calls, which a user cannot do for us."""

from typing import Any

import torch
from torch import Tensor

from .. import _cards
from . import _captures

_has_switched = False


class Order:
    """When the next use comes in another CUDA stream, that waits for the stream of the last."""

    def __init__(self) -> None:
        self._place: tuple[int, int, int] | None = None
        self._stream: Any = None

    def follow(self, like: Tensor) -> None:
        global _has_switched
        if (card := _cards.of(like)) is None:
            return
        capture = _captures.current()
        graph = 0 if capture is None or capture.is_rehearsal else id(capture)
        if (place := (graph, card, _cards.stream(card))) == self._place:
            return
        stream = torch.cuda.current_stream(card)
        # A capture starts on an idle card, and may not wait for work outside it.
        if self._place is not None and self._place[0] == graph:
            stream.wait_stream(self._stream)
            _has_switched = True
        self._place, self._stream = place, stream


def used_here(tensor: Tensor) -> Tensor:
    """Keeps its memory from being reused before this stream has read it."""
    if _has_switched and tensor.is_cuda:
        tensor.record_stream(torch.cuda.current_stream(tensor.device.index))
    return tensor
