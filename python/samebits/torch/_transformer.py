"""One block of a transformer."""

from typing import Any

import torch

from . import _upstream
from ._attention import (
    CoreAttention,
    MultiheadAttention,
    check_sequences,
    is_batch_first,
    microbatch,
    several,
)
from ._layer_ops import draw_seed, dropout_add
from ._layers import LayerNormMLP
from ._module import Device, Initializer, Module, autocast_type, probability
from ._norms import LayerNorm, RMSNorm


class TransformerLayer(Module):
    """h = x + dropout(attention(norm(x))), and y = h + dropout(mlp(norm(h))).

    Its parts are `self_attention`, `layernorm_mlp`, and `layernorm` with `output_layernorm`.
    """

    self_attention: MultiheadAttention
    layernorm_mlp: LayerNormMLP

    def __init__(
        self,
        hidden_size: int,
        ffn_hidden_size: int,
        num_attention_heads: int,
        num_gqa_groups: int | None = None,
        layernorm_epsilon: float = 1e-5,
        hidden_dropout: float = 0.1,
        attention_dropout: float = 0.1,
        init_method: Initializer = None,
        output_layer_init_method: Initializer = None,
        layer_number: int | None = None,
        kv_channels: int | None = None,
        self_attn_mask_type: str = "causal",
        window_size: tuple[int, int] | None = None,
        *,
        params_dtype: torch.dtype | None = None,
        output_layernorm: bool = False,
        fuse_qkv_params: bool = False,
        zero_centered_gamma: bool = False,
        qkv_weight_interleaved: bool = True,
        bias: bool = True,
        activation: str = "gelu",
        normalization: str = "LayerNorm",
        device: Device = None,
        attn_input_format: str = "sbhd",
        name: str | None = None,
        **upstream: Any,
    ) -> None:
        _upstream.check("TransformerLayer", upstream)
        super().__init__(name)
        self.hidden_dropout = probability("hidden_dropout", hidden_dropout)
        self.self_attn_mask_type, self.layer_number = self_attn_mask_type, layer_number
        self.output_layernorm = output_layernorm
        placed: dict[str, Any] = dict(
            params_dtype=params_dtype, device=device, zero_centered_gamma=zero_centered_gamma
        )
        shared: dict[str, Any] = dict(
            placed,
            bias=bias,
            normalization=normalization,
            init_method=init_method,
            output_layer_init_method=output_layer_init_method,
        )
        self_attention = MultiheadAttention(
            hidden_size,
            num_attention_heads,
            kv_channels,
            attention_dropout,
            layernorm_epsilon,
            attn_mask_type=self_attn_mask_type,
            window_size=window_size,
            num_gqa_groups=num_gqa_groups,
            input_layernorm=not output_layernorm,
            fuse_qkv_params=fuse_qkv_params,
            qkv_weight_interleaved=qkv_weight_interleaved,
            **shared,
        )
        self._add_part("self_attention", self_attention)
        mlp = LayerNormMLP(
            hidden_size, ffn_hidden_size, layernorm_epsilon, activation=activation, **shared
        )
        self._add_part("layernorm_mlp", mlp)
        if output_layernorm:
            norm = LayerNorm if normalization.lower() == "layernorm" else RMSNorm
            self._add_part("layernorm", norm(hidden_size, layernorm_epsilon, **placed))
        for module in (self, *self.children()):
            module._is_batch_first = is_batch_first(attn_input_format)  # type: ignore[assignment]

    @property
    def attention_dropout(self) -> float:
        return self.self_attention.attention_dropout

    @attention_dropout.setter
    def attention_dropout(self, value: float) -> None:
        self.self_attention.attention_dropout = value

    def _joined(self, branch: Any, x: torch.Tensor, seed: Any, earlier_draws: int) -> torch.Tensor:
        branch, *bias = several(branch)
        branch = branch if not bias or bias[0] is None else branch + bias[0]
        mask = seed if self.training and self.hidden_dropout else None
        drop = float(self.hidden_dropout), earlier_draws
        return self._swap(dropout_add(self._swap(branch), self._swap(x), mask, *drop))

    def forward(
        self,
        hidden_states: torch.Tensor,
        attention_mask: torch.Tensor | None = None,
        self_attn_mask_type: str | None = None,
        window_size: tuple[int, int] | None = None,
        *,
        is_first_microbatch: bool | None = None,
        rotary_pos_emb: Any = None,
        **upstream: Any,
    ) -> Any:
        """`attention_mask` is bool of [batch, 1, 1, sequence], true at padding."""
        _upstream.check("forward", upstream)
        check_sequences(hidden_states)
        # A view, so that its two gradients are added before any others of the input.
        x = hidden_states.to(autocast_type(hidden_states) or hidden_states.dtype)
        x, first = x.view_as(x), microbatch(is_first_microbatch)
        # One seed serves the three masks, which are its first draws.
        core = getattr(self.self_attention, "core_attention", None)
        draws = int(
            isinstance(core, CoreAttention) and core.training and core.attention_dropout > 0
        )
        seed = draw_seed(x) if draws or (self.training and self.hidden_dropout) else None
        branch = self.self_attention(
            x,
            attention_mask=attention_mask,
            attn_mask_type=self_attn_mask_type or self.self_attn_mask_type,
            window_size=window_size,
            rotary_pos_emb=rotary_pos_emb,
            **first,
            **({"_seed": seed} if draws else {}),
        )
        h = self._joined(branch, x, seed, draws)
        y = self._joined(self.layernorm_mlp(h, **first), h, seed, draws + 1)
        return (self.layernorm(y) if self.output_layernorm else y).contiguous()  # type: ignore[operator]
