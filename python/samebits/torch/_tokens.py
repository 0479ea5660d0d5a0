"""Where a tensor has its sequences, and which of their tokens are real."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _arrays
from .._errors import BadValue


def checked_format(layout: str) -> str:
    if layout not in ("sbhd", "bshd", "thd"):
        raise BadValue(f"the input format is {layout!r}; expected sbhd, bshd or thd")
    return layout


def within_reach(padding: Tensor) -> Tensor:
    """CUDA's kernels read a mask themselves. For others the host does, once for all layers."""
    if _arrays.is_placed(padding):
        padding = _arrays.placed.remembered(padding, "on the host", padding.cpu)
    return padding if padding.is_cuda else padding.cpu()


class Tokens(NamedTuple):
    layout: str
    shape: Sequence[int]
    """The leading axes of the tensor."""
    padding: Tensor | None = None
    """[batch, sequence], true at padding."""
    ends: Tensor | None = None
    """Or else the running sums of the lengths."""
    starts: Tensor | None = None
    """Where packed sequences start, if there is padding between them."""

    @staticmethod
    def of(layout: str, shape: Sequence[int], ends: Any, starts: Any = None) -> "Tokens":
        """From a user's `cu_seqlens` and `cu_seqlens_padded`."""
        tokens = Tokens(layout, shape, None, ends, starts)
        for sums in [each for each in (ends, starts) if each is not None]:
            if not isinstance(sums, Tensor) or sums.ndim != 1 or sums.is_floating_point():
                raise BadValue("cu_seqlens must be a tensor of integers, with one dimension")
            if len(sums) < 2 or (layout != "thd" and len(sums) <= tokens.batch_first()[0]):
                raise BadValue(f"cu_seqlens has lengths for {len(sums) - 1} sequences, too few")
        return tokens

    def batch_first(self) -> Sequence[int]:
        return self.shape[::-1] if self.layout == "sbhd" else self.shape

    def batch(self) -> int:
        return len(self._firsts()) if self.layout == "thd" else self.batch_first()[0]

    def padding_in(self, mask: Any, mask_type: str) -> Tensor | None:
        if mask is None:
            return None
        if self.layout == "thd":
            raise BadValue("packed tokens (thd) take cu_seqlens, and no padding mask")
        batch, length = self.batch_first()
        if not isinstance(mask, Tensor) or mask.shape not in (
            (batch, 1, 1, length),
            (batch, length),
        ):
            raise BadValue(
                f"attention_mask must be bool of [{batch}, 1, 1, {length}], true at padding"
            )
        is_eager = not torch.compiler.is_compiling()
        if mask.ndim == 4:
            is_unclear = length == 1 and "padding" not in mask_type and mask.dtype == torch.bool
            if is_unclear and is_eager and mask.any():
                raise BadValue(
                    "for sequences of one token, a true in attention_mask could mean padding or "
                    "a real token; name a mask type with padding"
                )
            return mask[:, 0, 0]
        # A tokenizer's mask, unless the type asks for padding. The wrong reading empties a row.
        padding = mask != 0 if "padding" in mask_type else mask == 0
        if length and is_eager and padding.all(1).any():
            meaning = "padding" if "padding" in mask_type else "a real token"
            raise BadValue(
                f"attention_mask leaves a sequence empty: under {mask_type}, a mask of [batch, "
                f"sequence] is true at {meaning}"
            )
        return padding

    def padded(self, padding: Tensor | None) -> "Tokens":
        """A mask also says on which side the padding is, so it takes the place of lengths."""
        return self if padding is None else Tokens(self.layout, self.shape, padding)

    def real(self) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        return self.padding, self.ends, self.starts

    def _spread(self, x: Tensor) -> Tensor:
        """From [batch, sequence], to a value for each token."""
        x = x.expand(*self.batch_first())
        return x.T if self.layout == "sbhd" else x

    def _firsts(self) -> Tensor:
        firsts = self.ends if self.starts is None else self.starts
        if firsts is None:
            raise BadValue("packed tokens (thd) need cu_seqlens")
        return firsts[:-1].cpu().long()

    def sequences(self) -> Tensor:
        """The number of each token's sequence."""
        if self.layout != "thd":
            return self._spread(torch.arange(self.batch_first()[0], device="cpu")[:, None])
        places = torch.arange(self.shape[0], device="cpu")
        return (torch.searchsorted(self._firsts(), places, right=True) - 1).clamp(min=0)

    def places(self) -> Tensor:
        """How far each token lies from the start of its sequence, with any padding before it."""
        if self.layout != "thd":
            return self._spread(torch.arange(self.batch_first()[1], device="cpu")[None])
        return torch.arange(self.shape[0], device="cpu") - self._firsts()[self.sequences()]

    def leading_padding(self) -> Tensor | None:
        """For each token, how much its sequence has."""
        if self.padding is None:
            return None
        return self._spread(
            (within_reach(self.padding) != 0).long().cumprod(1).sum(1, keepdim=True)
        )

    def are_real(self) -> Tensor:
        if self.padding is not None:
            return self._spread(self.padding.cpu() == 0)
        places = self.places()
        if self.ends is None:
            return places >= 0
        return (places >= 0) & (places < self.ends.cpu().diff()[self.sequences()])
