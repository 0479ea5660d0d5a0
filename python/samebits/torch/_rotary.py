"""The angles of rotary positions."""

from typing import Any

import torch

from .._errors import whole
from . import _upstream


class RotaryPositionEmbedding(torch.nn.Module):
    """Gives the angles that `rotary_pos_emb` takes, for heads of size `dim`."""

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
        _upstream.check(
            "RotaryPositionEmbedding",
            dict(
                rotary_percent=rotary_percent,
                interleaved=interleaved,
                seq_len_interpolation_factor=seq_len_interpolation_factor,
            ),
        )
        self.dim, self.rotary_base = whole("dim", dim, 2), rotary_base

    def forward(self, max_seq_len: int, offset: int = 0) -> torch.Tensor:
        pairs = torch.arange(0, self.dim, 2, device="cpu")
        positions = torch.arange(offset, offset + max_seq_len, device="cpu")
        # Rounded to f32 before the product, so that no machine's pow shows in the result.
        frequencies = (self.rotary_base ** (-pairs.double() / self.dim)).float()
        return torch.outer(positions.float(), frequencies).repeat(1, 2)[:, None, None]

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        # TransformerEngine saves what `rotary_base` decides.
        state_dict.pop(prefix + "inv_freq", None)
        super()._load_from_state_dict(state_dict, prefix, *rest)
