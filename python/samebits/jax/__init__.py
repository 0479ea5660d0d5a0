"""FP8 products for JAX and Flax, under TransformerEngine's configuration API."""

import importlib
from typing import TYPE_CHECKING

from . import quantize, sharding
from ._autocast import autocast, fp8_autocast, global_mesh_resource
from ._collections import update_collections
from ._config import (
    NVTE_FP8_COLLECTION_NAME,
    AmaxComputeAlgo,
    QuantizeConfig,
    ScalingMode,
    get_delayed_scaling,
    is_fp8_available,
)
from ._dense import dense
from ._mesh import MeshResource
from ._state import init_state, share_state

__all__ = [
    "NVTE_FP8_COLLECTION_NAME",
    "AmaxComputeAlgo",
    "Dense",
    "MeshResource",
    "QuantizeConfig",
    "ScalingMode",
    "autocast",
    "dense",
    "fp8_autocast",
    "get_delayed_scaling",
    "global_mesh_resource",
    "init_state",
    "is_fp8_available",
    "quantize",
    "sharding",
    "share_state",
    "update_collections",
]

if TYPE_CHECKING:
    from . import flax as flax
    from ._flax import Dense
else:

    def __getattr__(name: str) -> object:
        # So that the rest works without Flax.
        if name == "flax":
            return importlib.import_module(".flax", __name__)
        if name != "Dense":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from ._flax import Dense

        return Dense
