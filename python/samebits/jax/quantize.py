"""TransformerEngine's path to these names."""

from ._autocast import autocast, fp8_autocast
from ._collections import update_collections
from ._config import (
    NVTE_FP8_COLLECTION_NAME,
    AmaxComputeAlgo,
    QuantizeConfig,
    ScalingMode,
    get_delayed_scaling,
    is_fp8_available,
    is_scaling_mode_supported,
)

__all__ = [
    "NVTE_FP8_COLLECTION_NAME",
    "AmaxComputeAlgo",
    "QuantizeConfig",
    "ScalingMode",
    "autocast",
    "fp8_autocast",
    "get_delayed_scaling",
    "is_fp8_available",
    "is_scaling_mode_supported",
    "update_collections",
]
