"""TransformerEngine's path to these names."""

from ._autocast import global_mesh_resource
from ._mesh import MeshResource

__all__ = ["MeshResource", "global_mesh_resource"]
