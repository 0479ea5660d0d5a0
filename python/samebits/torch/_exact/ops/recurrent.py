"""Recurrent layers. PyTorch groups their products, and fuses their cells, by device."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from ...._errors import BadValue
from ..compose import composes

State = list[Tensor]
Cell = Callable[[Tensor, Tensor, State], State]
"""The next state, from the input's product, the state's product and the state."""


def _lstm(of_input: Tensor, of_state: Tensor, state: State) -> State:
    admits, keeps, new, shows = (of_state + of_input).chunk(4, 1)
    memory = keeps.sigmoid() * state[1] + admits.sigmoid() * new.tanh()
    return [shows.sigmoid() * memory.tanh(), memory]


def _gru(of_input: Tensor, of_state: Tensor, state: State) -> State:
    x, h = of_input.chunk(3, 1), of_state.chunk(3, 1)
    new = (x[2] + h[2] * (h[0] + x[0]).sigmoid()).tanh()
    return [(state[0] - new) * (h[1] + x[1]).sigmoid() + new]


_CELLS: dict[str, Cell] = {
    "lstm": _lstm,
    "gru": _gru,
    "rnn_tanh": lambda of_input, of_state, state: [(of_state + of_input).tanh()],
    "rnn_relu": lambda of_input, of_state, state: [(of_state + of_input).relu()],
}


def _as_state(hx: Any, batch: int, axis: int) -> State:
    state = [hx] if isinstance(hx, Tensor) else list(hx)
    for each in state:
        if each.size(axis) != batch:
            raise BadValue(f"the state is {list(each.shape)}, and the batch has {batch} rows")
    return state


def _step(
    cell: Cell, input: Tensor, hx: Any, w_ih: Tensor, w_hh: Tensor, b_ih: Any, b_hh: Any
) -> Any:
    state = _as_state(hx, len(input), 0)
    state = cell(linear(input, w_ih, b_ih), linear(state[0], w_hh, b_hh), state)
    return tuple(state) if state[1:] else state[0]


def _sweep(
    cell: Cell, x: Tensor, sizes: list[int], state: State, own: State, has_biases: bool, turn: int
) -> tuple[Tensor, State]:
    """One layer in one direction. At each step, the first `sizes` sequences have an element."""
    w_ih, w_hh, *rest = own
    b_ih, b_hh, *projection = rest if has_biases else [None, None, *rest]
    outputs = []
    for of_input in linear(x, w_ih, b_ih).split(sizes)[::turn]:
        live = len(of_input)
        old = [each[:live] for each in state]
        new = cell(of_input, linear(old[0], w_hh, b_hh), old)
        new[0] = functools.reduce(linear, projection, new[0])  # type: ignore[arg-type]
        outputs.append(new[0])
        is_whole = live == len(state[0])
        state = (
            new if is_whole else [torch.cat([a, b[live:]]) for a, b in zip(new, state, strict=True)]
        )
    return torch.cat(outputs[::turn]), state


def _network(
    cell: Cell,
    hx: Any,
    params: State,
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    input: Any = None,
    batch_first: Any = None,
    data: Any = None,
    batch_sizes: Any = None,
) -> Any:
    if data is None:
        input = input.transpose(0, 1) if batch_first else input
        x, sizes = input.flatten(0, 1), [input.size(1)] * len(input)
    else:
        x, sizes = data, batch_sizes.tolist()
    if not sizes:
        raise BadValue("a recurrent layer needs a sequence of at least one element")
    first, turns = _as_state(hx, sizes[0], 1), (1, -1)[: 1 + bidirectional]
    each, last = len(params) // (num_layers * len(turns)), list[State]()
    for layer in range(num_layers):
        x, outputs = torch.dropout(x, dropout, train) if layer else x, []
        for turn in turns:
            at = len(last)
            own, state = params[at * each :][:each], [it[at] for it in first]
            output, state = _sweep(cell, x, sizes, state, own, has_biases, turn)
            outputs.append(output)
            last.append(state)
        x = torch.cat(outputs, 1)
    if data is None:
        x = x.unflatten(0, input.shape[:2]).transpose(0, int(batch_first))
    return x, *map(torch.stack, zip(*last, strict=True))


for name, cell in _CELLS.items():
    composes(name, above=True, widens=False)(functools.partial(_network, cell))
    composes(f"{name}_cell", above=True, widens=False)(functools.partial(_step, cell))
