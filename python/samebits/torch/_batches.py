"""After an update on a card, the first pass asks for the multipliers of all that it has stepped.

They are not kept from the update itself, since others may write to a state between two steps.
"""

import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING

from torch import Tensor

from .. import _native
from . import _captures, _private
from ._rescale import Request, rescaled
from ._state_file import Direction
from ._streams import used_here

if TYPE_CHECKING:
    from ._scaling import Scaling


class Batch:
    """Each member takes its multipliers once."""

    def __init__(self, direction: Direction, members: Sequence[tuple["Scaling", int]]) -> None:
        self._direction = direction
        self._members = [(weakref.ref(scaling), product) for scaling, product in members]
        self._asked_for: object = None
        self._given: dict[tuple[int, int], tuple[int, Tensor]] = {}
        for scaling, product in members:
            scaling.batches[direction, product] = self

    def take(self, scaling: "Scaling", product: int, recipe: _native.Recipe) -> Tensor | None:
        occasion = recipe, _captures.current()
        if self._asked_for is None:
            self._asked_for = occasion
            self._ask(recipe)
        del scaling.batches[self._direction, product]
        version, given = self._given.pop((scaling.number, product), (None, None))
        is_fresh = self._asked_for == occasion and version == _private.version(scaling.state)
        return used_here(given) if is_fresh and given is not None else None

    def _ask(self, recipe: _native.Recipe) -> None:
        members = [
            (scaling, product)
            for alive, product in self._members
            if (scaling := alive()) is not None
            and scaling.batches.get((self._direction, product)) is self
            and scaling.has_history()
        ]
        requests = [
            Request(it.history(product, self._direction), recipe) for it, product in members
        ]
        for (it, product), given in zip(members, rescaled(self._direction, requests), strict=True):
            self._given[it.number, product] = _private.version(it.state), given
