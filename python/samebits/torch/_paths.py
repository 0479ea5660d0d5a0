"""TransformerEngine's submodules, so that a script ports by changing the start of its imports."""

import sys
from types import ModuleType

import torch

from .. import recipe

_SCOPES = """autocast fp8_autocast fp8_model_init get_default_recipe is_fp8_available
is_mxfp8_available quantized_model_init get_default_fp8_recipe dist_group_type"""
_NAMES = {
    "attention.dot_product_attention": "DotProductAttention",
    "attention.inference": "InferenceParams",
    "attention.multi_head_attention": "MultiheadAttention",
    "attention.rope": "RotaryPositionEmbedding apply_rotary_pos_emb",
    "cross_entropy": "parallel_cross_entropy",
    "distributed": "checkpoint",
    "fp8": f"{_SCOPES} {' '.join(recipe.__all__)}",
    "graph": "make_graphed_callables",
    "module.grouped_linear": "GroupedLinear",
    "module.layernorm": "LayerNorm",
    "module.layernorm_linear": "LayerNormLinear",
    "module.layernorm_mlp": "LayerNormMLP",
    "module.linear": "Linear",
    "module.rmsnorm": "RMSNorm",
    "optimizers.multi_tensor_apply": "multi_tensor_applier",
    "quantization": f"{_SCOPES} is_fp8_block_scaling_available is_nvfp4_available",
    "tensor.utils": "cast_master_weights_to_fp8",
    "transformer": "TransformerLayer",
    "utils": "is_bf16_available",
}
"""Each name is also in the packages above its module."""


def add_to(package: str) -> None:
    known = vars(recipe) | vars(sys.modules[package])
    known["get_default_fp8_recipe"] = known["get_default_recipe"]
    known["dist_group_type"] = getattr(torch.distributed, "ProcessGroup", None)
    for path, names in _NAMES.items():
        parent = sys.modules[package]
        for part in path.split("."):
            full_name = f"{parent.__name__}.{part}"
            module = sys.modules.setdefault(full_name, ModuleType(full_name))
            vars(module).update({name: known[name] for name in names.split()}, __path__=[])
            setattr(parent, part, module)
            parent = module
