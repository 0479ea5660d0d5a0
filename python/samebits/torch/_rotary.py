"""Rotary positions: their angles, and the op that turns queries and keys by them."""

from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from .. import _native
from .._arrays import Call, is_queued
from .._errors import BadValue, Unsupported, whole
from . import _captures, _op, _private, _upstream
from ._tokens import Tokens, checked_format


class RotaryPositionEmbedding(torch.nn.Module):
    """Gives the angles that `rotary_pos_emb` takes, for heads of size `dim`.

    `rotary_percent` is the share of a head that turns. `interleaved` pairs neighbours, and not the
    two halves.
    """

    def __init__(
        self,
        dim: int,
        rotary_percent: float = 1.0,
        seq_len_interpolation_factor: float | None = None,
        pretrained_max_position_embeddings: int | None = None,
        rotary_base: float = 10000.0,
        interleaved: bool = False,
    ) -> None:
        super().__init__()
        turned = int(whole("dim", dim) * min(rotary_percent, 1))
        self.dim = whole("dim · rotary_percent", turned, 2)
        if not rotary_base > 0:
            raise BadValue(f"rotary_base is {rotary_base!r}; expected a positive number")
        self.rotary_base, self.interleaved = rotary_base, interleaved
        self.seq_len_interpolation_factor = seq_len_interpolation_factor
        self.pretrained_max_position_embeddings = pretrained_max_position_embeddings
        self._given: Tensor | None = None

    @property
    def inv_freq(self) -> Tensor:
        """The angle of each pair for one position. Assign others to replace those of the base."""
        if self._given is not None:
            return self._given
        # Rounded to f32 before any product, so that no machine's pow shows in the result.
        angles = [float(self.rotary_base) ** (-pair / self.dim) for pair in range(0, self.dim, 2)]
        return torch.tensor(angles, dtype=torch.float32, device="cpu")

    @inv_freq.setter
    def inv_freq(self, given: Tensor) -> None:
        self._given = given.detach().to("cpu", torch.float32, copy=True)

    def forward(self, max_seq_len: int, offset: int = 0) -> Tensor:
        positions = torch.arange(offset, offset + max_seq_len, device="cpu").float()
        factor, learned = self.seq_len_interpolation_factor, self.pretrained_max_position_embeddings
        if factor is not None and learned is not None:
            positions = positions * (1 / max(factor, max_seq_len / learned))
        angles = torch.outer(positions, self.inv_freq)
        angles = angles.repeat_interleave(2, 1) if self.interleaved else angles.repeat(1, 2)
        return angles[:, None, None]

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, *rest: Any) -> None:
        if self._given is not None:
            destination[prefix + "inv_freq"] = self._given

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        # TransformerEngine also saves those that the base decides, perhaps rounded to 16 bits.
        own = self.inv_freq
        saved = state_dict.pop(prefix + "inv_freq", own).cpu()
        room = 4 * torch.finfo(saved.dtype).eps
        if saved.shape != own.shape or not torch.allclose(saved.float(), own, room, 1e-7):
            self.inv_freq = saved
        super()._load_from_state_dict(state_dict, prefix, *rest)


class _Table(NamedTuple):
    angles: Tensor
    backend: str
    turns: _native.Rotary
    is_even: bool
    """Whether the angles rise in equal steps, so that only the distance of two tokens matters."""


_latest: deque[_Table] = deque(maxlen=4)
"""The layers of a model share their angles, and the host makes the table."""
_on_cards: deque[tuple[object, Tensor, Tensor, _Table]] = deque(maxlen=4)
"""Where some angles lie, the tensor that keeps them there, a copy, and their table."""
_of_places: deque[tuple[object, Tensor, Any, _Table]] = deque(maxlen=2)
_T = TypeVar("_T")


def _table(call: Call, angles: Tensor) -> _Table:
    angles, backend = angles.float().cpu(), call.device.name
    for table in tuple(_latest):
        if table.backend == backend and torch.equal(table.angles, angles):
            return table
    turns, exact = _native.Rotary(call.take(angles)), angles.double()
    is_even = bool((exact.diff(n=2, dim=0).abs() <= 1e-6 * exact[2:]).all())
    _latest.append(table := _Table(angles.clone(), backend, turns, is_even))
    return table


def _table_without_waiting(call: Call, angles: Tensor, interleaved: bool) -> _Table:
    """Angles on a card are read back only when they are new, or PyTorch has seen them change."""

    def place() -> object:
        layout = angles.data_ptr(), angles.shape, angles.stride(), angles.dtype
        return *layout, _private.version(angles), interleaved, call.device.name

    capture, now = _captures.current(), place()
    seen = next((each for each in tuple(_on_cards) if each[0] == now), None)
    if seen is None:
        if capture and not capture.is_rehearsal:
            _captures.refuse("the first use of rotary angles that are on the card")
        table = _table(call, _as_halves(angles, angles.shape[-1]) if interleaved else angles)
        _on_cards.append(seen := (place(), angles, angles.clone(), table))
    else:
        # A write that PyTorch has not seen must not pass in silence.
        torch._assert_async((angles == seen[2]).all(), "rotary angles were changed through .data")
    _, _, copy, table = seen

    def ensure_same() -> None:
        nonlocal now
        if place() != now and not torch.equal(angles, copy):
            raise _captures.Stale("the rotary angles have changed since this graph was captured")
        now = place()

    if capture:
        capture.before[id(copy)], capture.held[id(table)] = ensure_same, table
    return table


def _kept(table: _Table, places: Tensor, is_padded: bool, make: Callable[[], _T]) -> _T:
    """Every layer asks for the same places, and they would travel to the device each time."""
    capture, same = _captures.current(), (id(table), is_padded)
    seen = (it for it in tuple(_of_places) if it[0] == same and torch.equal(it[1], places))
    if (entry := next(seen, None)) is None:
        entry = same, places.clone(), make(), table
        # What a capture has made has no values until it is replayed.
        if capture is None or capture.is_rehearsal:
            _of_places.append(entry)
    if capture:
        capture.held[id(entry)] = entry
    found: _T = entry[2]
    return found


def _as_halves(x: Tensor, width: int, is_undoing: bool = False) -> Tensor:
    pairs = x[..., :width].unflatten(-1, (2, -1) if is_undoing else (-1, 2))
    return torch.cat([pairs.transpose(-1, -2).flatten(-2), x[..., width:]], -1)


def _turn(
    x: Tensor, angles: Tensor, places: Tensor, skipped: Any, interleaved: bool, sign: float
) -> tuple[Tensor]:
    call, width = Call(x), angles.shape[-1]
    if width % 2 or width > x.shape[-1]:
        raise BadValue(f"there are {width} rotary angles for heads of {x.shape[-1]}")
    if angles.is_cuda and not angles.is_inference():
        table = _table_without_waiting(call, angles, interleaved)
    else:
        if angles.is_cuda:
            _captures.refuse("rotary angles that were made under inference_mode")
        table = _table(call, _as_halves(angles, width) if interleaved else angles)
    skipped = skipped if table.is_even else None
    if skipped is not None and not skipped.is_cuda:
        places, skipped = (places - skipped).clamp(min=0), None
    heads = call.take(_as_halves(x, width) if interleaved else x)
    if not is_queued(x):
        turns = table.turns.at(Call(places, "cpu").take(places))
    elif skipped is None:
        turns = _kept(
            table, places, False, lambda: table.turns.at(Call(places, "cpu").take(places))
        )
    else:
        on_card = _kept(table, places, True, lambda: call.take(places))
        turns = table.turns.after(on_card, call.take(skipped))
    y = call.give(turns.turn(heads, sign))
    return (_as_halves(y, width, True) if interleaved else y,)


_rotary = _op.differentiable(
    "rotary",
    "Tensor x, Tensor angles, Tensor places, Tensor? skipped, bool interleaved, float sign",
    1,
    _turn,
    lambda x, *rest: (x.new_empty(x.shape),),
    lambda given, _: (given[1:4], given[4]),
    lambda saved, interleaved, dy: [torch.ops.samebits.rotary(dy, *saved, interleaved, -1.0)[0]],
)


def turned(
    x: Tensor, angles: Any, places: Tensor, skipped: Tensor | None, interleaved: bool
) -> Tensor:
    """Each token at its place. Evenly spaced angles start after the padding that is `skipped`."""
    if not isinstance(angles, Tensor) or angles.ndim != 4 or angles.shape[1:3] != (1, 1):
        raise BadValue("rotary_pos_emb must be a tensor of angles, [positions, 1, 1, size]")
    if angles.requires_grad and torch.is_grad_enabled():
        raise Unsupported("rotary_pos_emb needs a gradient, and attention gives it none")
    return _rotary(x, angles[:, 0, 0], places, skipped, bool(interleaved), 1.0)


def places_of(tokens: Tokens) -> Tensor:
    """Padding that lengths describe may lie past the last angle, so it stands at 0."""
    return tokens.places() if tokens.ends is None else tokens.places() * tokens.are_real()


def apply_rotary_pos_emb(
    t: Tensor,
    freqs: Tensor,
    tensor_format: str = "sbhd",
    start_positions: Tensor | None = None,
    interleaved: bool = False,
    fused: bool = False,
    cu_seqlens: Tensor | None = None,
    **upstream: Any,
) -> Tensor:
    """Turns queries or keys by the angles `freqs`, each sequence from its `start_positions` on."""
    _upstream.check("apply_rotary_pos_emb", upstream)
    _op.check_input(t)
    if t.ndim != len(checked_format(tensor_format)):
        raise BadValue(f"the input is {list(t.shape)}; expected [{', '.join(tensor_format)}]")
    tokens = Tokens.of(tensor_format, t.shape[:-2], cu_seqlens if t.ndim == 3 else None)
    places = places_of(tokens)
    if start_positions is not None:
        _op.check_input(start_positions)
        if start_positions.ndim != 1 or len(start_positions) < tokens.batch():
            raise BadValue(f"start_positions must have one for each of {tokens.batch()} sequences")
        if start_positions.is_cuda:
            _captures.refuse("reading start_positions back from the card")
        places = places + start_positions.cpu()[tokens.sequences()]
    return turned(t, freqs, places, None, interleaved)
