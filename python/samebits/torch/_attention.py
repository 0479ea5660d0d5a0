"""Self-attention, and its projections."""

from typing import Any

import torch

from .. import _native
from .._errors import BadValue, Unsupported, whole
from ..recipe import Recipe
from . import _context, _op, _upstream
from ._attention_op import attention
from ._layer_ops import draw_seed
from ._layers import LayerNormLinear, Linear
from ._module import EXTRA_STATE, Device, Initializer, Module, probability


def _mask_kinds(mask_type: str, window: tuple[int, int] | None = None) -> list[str]:
    kinds = mask_type.replace(",", "_").removesuffix("_bottom_right").split("_")
    if mask_type != "no_mask" and not all(kind in ("causal", "padding") for kind in kinds):
        raise Unsupported(
            f"the mask type is {mask_type!r}; expected causal, padding, padding_causal or no_mask"
        )
    if window is not None and tuple(window) not in ((-1, -1), (-1, 0 if "causal" in kinds else -1)):
        raise Unsupported(f"under {mask_type}, attention supports only window_size=None")
    return kinds


def is_batch_first(layout: str) -> bool:
    if layout not in ("sbhd", "bshd"):
        raise Unsupported(f"the input format is {layout!r}; expected sbhd or bshd")
    return layout == "bshd"


def check_sequences(x: torch.Tensor) -> None:
    _op.check_input(x)
    if x.ndim != 3:
        raise BadValue(f"the input is {list(x.shape)}; expected three dimensions")


def _angles(given: Any) -> torch.Tensor | None:
    if given is None:
        return None
    is_pair = isinstance(given, tuple) and len(given) == 2
    if is_pair and (given[0] is given[1] or torch.equal(*given)):
        given = given[0]
    if not isinstance(given, torch.Tensor) or given.ndim != 4 or given.shape[1:3] != (1, 1):
        raise BadValue("rotary_pos_emb must be one tensor of angles, [positions, 1, 1, head size]")
    if given.requires_grad and torch.is_grad_enabled():
        raise Unsupported("rotary_pos_emb needs a gradient, and attention gives it none")
    return given[:, 0, 0]


def _optional(name: str, value: int | None) -> int | None:
    return None if value is None else whole(name, value, 1)


def microbatch(is_first: bool | None) -> dict[str, bool]:
    """No keyword unless it is needed, since a part may have been replaced by any module."""
    return {} if is_first is None else {"is_first_microbatch": is_first}


def several(results: Any) -> tuple[Any, ...]:
    return results if isinstance(results, tuple) else (results,)


class CoreAttention(Module):
    """Attention itself, from [sequence, batch, queries | keys | values] to the heads' outputs."""

    def __init__(self, geometry: tuple[int, ...], attention_dropout: float) -> None:
        super().__init__()
        self._geometry = geometry
        self.attention_dropout = probability("attention_dropout", attention_dropout)
        self._own_accumulate = "f32"

    def _use(self, recipe: Recipe) -> None:
        self._own_accumulate = recipe.accumulate

    def forward(
        self,
        qkv: torch.Tensor,
        attention_mask: torch.Tensor | None = None,
        attn_mask_type: str = "causal",
        rotary_pos_emb: Any = None,
        seed: torch.Tensor | None = None,
    ) -> torch.Tensor:
        check_sequences(qkv)
        kinds, ambient = _mask_kinds(attn_mask_type), _context.ambient()
        if not isinstance(attention_mask, torch.Tensor) and (
            attention_mask is not None or "padding" in kinds
        ):
            shape = [qkv.shape[1], 1, 1, qkv.shape[0]]
            raise BadValue(f"attention_mask must be bool of {shape}, true at padding")
        if not (self.training and self.attention_dropout):
            seed = None
        elif seed is None:
            seed = draw_seed(qkv)
        plan = None if ambient.is_default else ambient.plan
        return attention(
            qkv,
            _angles(rotary_pos_emb),
            seed,
            attention_mask,
            "causal" in kinds,
            *self._geometry,
            self._own_accumulate if plan is None else plan.accumulate,
            float(self.attention_dropout),
        )

    def _hand_state_to_parts(self, state_dict: dict[str, Any], prefix: str) -> None:
        for path in ("", "fused_attention."):
            state_dict.pop(prefix + path + EXTRA_STATE, None)


class MultiheadAttention(Module):
    """Self-attention with its projections, over [sequence, batch, hidden] by default.

    Its parts are `qkv` (`layernorm_qkv` with `input_layernorm`), `core_attention` and `proj`.
    """

    core_attention: CoreAttention
    proj: Linear

    def __init__(
        self,
        hidden_size: int,
        num_attention_heads: int,
        kv_channels: int | None = None,
        attention_dropout: float = 0.1,
        layernorm_epsilon: float = 1e-5,
        init_method: Initializer = None,
        output_layer_init_method: Initializer = None,
        layer_number: int | None = None,
        attn_mask_type: str = "causal",
        window_size: tuple[int, int] | None = None,
        *,
        num_gqa_groups: int | None = None,
        params_dtype: torch.dtype | None = None,
        return_bias: bool = False,
        return_layernorm_output: bool = False,
        input_layernorm: bool = False,
        fuse_qkv_params: bool = False,
        zero_centered_gamma: bool = False,
        qkv_weight_interleaved: bool = True,
        bias: bool = True,
        normalization: str = "LayerNorm",
        device: Device = None,
        qkv_format: str = "sbhd",
        name: str | None = None,
        **upstream: Any,
    ) -> None:
        _upstream.check("MultiheadAttention", upstream)
        super().__init__(name)
        hidden, heads = (
            whole("hidden_size", hidden_size),
            whole("num_attention_heads", num_attention_heads),
        )
        chosen = _optional("num_gqa_groups", num_gqa_groups), _optional("kv_channels", kv_channels)
        _, groups, size = _native.attention_geometry(hidden, heads, *chosen)
        _mask_kinds(attn_mask_type, window_size)
        self.attn_mask_type, self._is_batch_first = attn_mask_type, is_batch_first(qkv_format)
        self._groups = groups if fuse_qkv_params and qkv_weight_interleaved else None
        self._widths = heads * size, groups * size, groups * size
        self._first = "layernorm_qkv" if input_layernorm else "qkv"

        shared: dict[str, Any] = dict(bias=bias, params_dtype=params_dtype, device=device)
        split = dict(zip(["query", "key", "value"], self._widths, strict=True))
        first: dict[str, Any] = dict(
            shared, init_method=init_method, parameters_split=None if fuse_qkv_params else split
        )
        qkv: Module
        if input_layernorm:
            qkv = LayerNormLinear(
                hidden,
                sum(self._widths),
                layernorm_epsilon,
                normalization=normalization,
                zero_centered_gamma=zero_centered_gamma,
                return_layernorm_output=return_layernorm_output,
                **first,
            )
        else:
            qkv = Linear(hidden, sum(self._widths), **first)
        self._add_part(self._first, qkv, self._first.replace("qkv", "linear_qkv"))
        self._add_part("core_attention", CoreAttention((heads, groups, size), attention_dropout))
        last: dict[str, Any] = dict(
            shared, init_method=output_layer_init_method, return_bias=return_bias
        )
        self._add_part("proj", Linear(heads * size, hidden, **last))

    @property
    def attention_dropout(self) -> float:
        return self.core_attention.attention_dropout

    @attention_dropout.setter
    def attention_dropout(self, value: float) -> None:
        self.core_attention.attention_dropout = value

    def _regrouped(self, qkv: torch.Tensor) -> torch.Tensor:
        """An interleaved weight gives each group's queries, key and value in turn."""
        if self._groups is None:
            return qkv
        widths = [width // self._groups for width in self._widths]
        parts = qkv.unflatten(-1, (self._groups, sum(widths))).split(widths, -1)
        return torch.cat([part.flatten(-2) for part in parts], -1)

    def forward(
        self,
        hidden_states: torch.Tensor,
        attention_mask: torch.Tensor | None = None,
        encoder_output: None = None,
        attn_mask_type: str | None = None,
        window_size: tuple[int, int] | None = None,
        is_first_microbatch: bool | None = None,
        *,
        rotary_pos_emb: Any = None,
        _seed: torch.Tensor | None = None,
        **upstream: Any,
    ) -> Any:
        """`attention_mask` is bool of [batch, 1, 1, sequence], true at padding."""
        _upstream.check("forward", dict(upstream, encoder_output=encoder_output))
        check_sequences(hidden_states)
        mask_type, first = attn_mask_type or self.attn_mask_type, microbatch(is_first_microbatch)
        _mask_kinds(mask_type, window_size)
        qkv, *norm = several(getattr(self, self._first)(self._swap(hidden_states), **first))
        heads = self.core_attention(
            self._regrouped(qkv), attention_mask, mask_type, rotary_pos_emb, _seed
        )
        y, *bias = several(self.proj(heads, **first))
        y = self._swap(y).contiguous()
        return (y, *bias, *[self._swap(each) for each in norm]) if bias or norm else y
