"""TransformerEngine's arguments for what samebits does not do."""

from collections.abc import Mapping
from typing import Any

from .._errors import Unsupported

_WITHOUT_EFFECT = frozenset(
    """seq_length micro_batch_size layer_number get_rng_state_tracker rng_tracker_name ub_name
    symmetric_ar_type save_original_input fast_zero_fill checkpoint_core_attention checkpoint
    enc_dec_attn_mask_type enc_dec_window_size return_layernorm_output_gathered parallel_mode
    set_parallel_mode sequence_parallel max_seqlen_q max_seqlen_kv ub_tp_comm_overlap
    pad_between_seqs bottom_right_diagonal enc_dec_bottom_right_diagonal qk_norm_eps
    qk_norm_before_rope thd_attention_policy_dispatch sm_margin
    ub_overlap_ag ub_overlap_rs ub_overlap_rs_dgrad ub_bulk_dgrad ub_bulk_wgrad""".split()
)
"""They tune speed or memory, or matter only beside something that is refused below."""

_ONLY: dict[str, Any] = {
    **dict.fromkeys(
        """tp_group activation_params encoder_output enc_dec_attn_mask inference_params
        core_attention_bias alibi_slopes cu_seqlens_q cu_seqlens_kv qk_norm_type
        cu_seqlens_q_padded cu_seqlens_kv_padded thd_attention_policies
        seq_len_interpolation_factor""".split()
    ),
    **dict.fromkeys(
        """fuse_wgrad_accumulation delay_wgrad_compute apply_residual_connection_post_layernorm
        parallel_attention_mlp rotary_pos_interleaved fp8_output fp8_grad return_layernorm_output
        drop_path_rate softcap interleaved""".split(),
        False,
    ),
    "single_grouped_parameter": False,
    "tp_size": 1,
    "rotary_percent": 1,
    "attention_type": "self",
    "layer_type": "encoder",
    "softmax_type": "vanilla",
    "core_attention_bias_type": "no_bias",
}


def check(owner: str, arguments: Mapping[str, Any]) -> None:
    """Lets pass only those values that change no result."""
    for name, value in arguments.items():
        if name in _WITHOUT_EFFECT:
            continue
        if name not in _ONLY:
            raise TypeError(f"{owner} got an unexpected keyword argument {name!r}")
        only = _ONLY[name]
        if value is not None and (only is None or value != only):
            raise Unsupported(f"{owner} supports only {name}={only!r}")
