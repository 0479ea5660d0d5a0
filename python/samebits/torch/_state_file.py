"""A module's scaling state as the bytes of a safetensors file, whose size does not change.

Each history has room for `LEAST_ROWS` amaxes, and its true length is stored beside it. So a new
module's state has the shape of a trained one's, as `torch.distributed.checkpoint` and DDP need.
A state without any history is all zeros, which averaging a model with another leaves as it is.
"""

import functools
import json
import math
from types import SimpleNamespace
from typing import Literal, NamedTuple, TypeAlias

import torch

from .. import _native
from .._arrays import Call
from .._errors import BadType, BadValue

Direction: TypeAlias = Literal["forward", "backward"]
SUFFIXES: dict[Direction, str] = {"forward": "fwd", "backward": "bwd"}
LEAST_ROWS = 1024


def slots(direction: Direction) -> int:
    """TransformerEngine's: input, weight and output, or the gradients of output and input."""
    return 3 if direction == "forward" else 2


class History(NamedTuple):
    """Views of the state, for one product in one direction."""

    scale: torch.Tensor
    amaxes: torch.Tensor
    """The first row waits for an update, and the last is the latest."""
    length: torch.Tensor
    """It is 0 until the first update."""
    whole: torch.Tensor
    """The three, one after another."""

    def write(self, scale: torch.Tensor, amaxes: torch.Tensor) -> None:
        self.scale.copy_(scale)
        if amaxes.shape == self.amaxes.shape:
            self.amaxes.copy_(amaxes)
        else:
            self.amaxes.zero_()
            self.amaxes[:1].copy_(amaxes[:1])
            self.amaxes[len(self.amaxes) - len(amaxes) + 1 :].copy_(amaxes[1:])
        self.length.fill_(len(amaxes))


def _trimmed(amaxes: torch.Tensor, length: int) -> torch.Tensor:
    return torch.cat([amaxes[:1], amaxes[len(amaxes) - length + 1 :]])


def _names(prefix: str, direction: Direction) -> list[str]:
    return [f"{prefix}{kind}_{SUFFIXES[direction]}" for kind in ("scale", "amax_history", "length")]


class Layout:
    def __init__(self, prefixes: tuple[str, ...], rows: int) -> None:
        self.prefixes, self.rows = prefixes, rows
        entries: dict[str, object] = {
            "__metadata__": {
                "format": "samebits-scaling",
                "version": "2",
                "arithmetic": str(_native.arithmetic),
            }
        }
        self._starts: dict[tuple[int, Direction], int] = {}
        end = 0
        for product, prefix in enumerate(prefixes):
            for direction in SUFFIXES:
                self._starts[product, direction], width = end, slots(direction)
                shapes: list[list[int]] = [[width], [rows, width], []]
                for name, shape in zip(_names(prefix, direction), shapes, strict=True):
                    offsets = [4 * end, 4 * (end := end + math.prod(shape))]
                    entries[name] = {"dtype": "F32", "shape": shape, "data_offsets": offsets}
        text = json.dumps(entries, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        self._header = len(text).to_bytes(8, "little") + text
        self._size = len(self._header) + 4 * end

    def blank(self) -> torch.Tensor:
        with torch.inference_mode(False):
            return torch.zeros(self._size, dtype=torch.uint8, device="cpu")

    def new(self) -> torch.Tensor:
        state = self.blank()
        state[: len(self._header)] = torch.frombuffer(bytearray(self._header), dtype=torch.uint8)
        for product, direction in self._starts:
            self.history(state, product, direction).scale.fill_(1)
        return state

    def describes(self, state: torch.Tensor) -> bool:
        is_bytes = (state.dtype, state.shape, state.is_meta) == (torch.uint8, (self._size,), False)
        return is_bytes and bytes(state[: len(self._header)].tolist()) == self._header

    def history(self, state: torch.Tensor, product: int, direction: Direction) -> History:
        start, width = len(self._header) + 4 * self._starts[product, direction], slots(direction)
        floats = state[start : start + 4 * (width * (self.rows + 1) + 1)].view(torch.float32)
        return History(floats[:width], floats[width:-1].view(self.rows, width), floats[-1], floats)


@functools.cache
def layout(prefixes: tuple[str, ...], rows: int) -> Layout:
    return Layout(prefixes, rows)


def is_foreign(state: object) -> bool:
    """Whether it is TransformerEngine's pickle, which is never opened."""
    if not isinstance(state, torch.Tensor):
        return True
    start = bytes(state[:9].tolist()) if state.dtype == torch.uint8 and state.ndim == 1 else b""
    return start.startswith(b"\x80") and not start.endswith(b"{")


Histories: TypeAlias = dict[tuple[str, Direction], tuple[torch.Tensor, torch.Tensor]]
"""By each product's prefix: its scales, and its amaxes at their true length."""


def read(state: object) -> Histories:
    """Those in a state of any version. TransformerEngine's has none that we read."""
    if is_foreign(state) or not isinstance(state, torch.Tensor) or state.is_meta:
        return {}
    if not state.any():
        return {}
    if state.dtype != torch.uint8:
        raise BadType(f"_extra_state is {state.dtype}; expected the uint8 that was saved")
    call, histories = Call(torch.empty(0, device="cpu"), "cpu"), {}
    stored = _native.scaling_tensors(state.cpu().numpy().tobytes())
    tensors = {name: call.give(tensor) for name, tensor in stored.items()}
    for direction, suffix in SUFFIXES.items():
        for prefix in [name[:-9] for name in tensors if name.endswith(f"scale_{suffix}")]:
            scale, amaxes, length = (tensors.pop(name, None) for name in _names(prefix, direction))
            width, rows = slots(direction), 0 if amaxes is None else amaxes.numel()
            rows //= width
            length = rows if length is None else float(length.sum())
            if not rows or (scale.shape, amaxes.shape) != ((width,), (rows, width)):
                raise BadValue(
                    f"the scaling state is damaged: {prefix}scale_{suffix} has no history"
                )
            if length not in range(rows + 1):
                raise BadValue(
                    f"the scaling state is damaged: a history of {rows} has {length} rows"
                )
            if length:
                histories[prefix, direction] = scale, _trimmed(amaxes, int(length))
    if tensors:
        raise BadValue(
            f"the tensor {next(iter(tensors))!r} of the scaling state belongs to no layer"
        )
    return histories


def write(
    prefixes: tuple[str, ...], histories: Histories, rows: int = 0
) -> tuple[Layout, torch.Tensor]:
    """A state with room for them, and for `rows`."""
    rows = max(LEAST_ROWS, rows, *[len(amaxes) for _, amaxes in histories.values()])
    fitting = layout(prefixes, rows)
    state = fitting.new() if histories else fitting.blank()
    for (prefix, direction), tensors in histories.items():
        if prefix not in prefixes:
            name = _names(prefix, direction)[0]
            raise BadValue(f"the tensor {name!r} of the scaling state belongs to no layer")
        fitting.history(state, prefixes.index(prefix), direction).write(*tensors)
    return fitting, state


def meta(histories: Histories, prefix: str) -> dict[str, SimpleNamespace]:
    """One product's, under the names of TransformerEngine's `fp8_meta`."""
    return {
        f"scaling_{SUFFIXES[direction]}": SimpleNamespace(scale=scale, amax_history=amaxes)
        for (its_prefix, direction), (scale, amaxes) in histories.items()
        if its_prefix == prefix
    }


def joined(metas: list[dict[str, SimpleNamespace]]) -> dict[str, SimpleNamespace]:
    """Those of several products, side by side."""
    keys = [key for key in ("scaling_fwd", "scaling_bwd") if any(key in each for each in metas)]
    return {
        key: SimpleNamespace(
            scale=torch.cat([each[key].scale for each in metas if key in each]),
            amax_history=torch.cat([each[key].amax_history for each in metas if key in each], 1),
        )
        for key in keys
    }
