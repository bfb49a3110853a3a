"""The groups that a mesh gives each kind of parallelism."""

from collections.abc import Callable

from hpccoll.group.mesh import Mesh, default_mesh
from hpccoll.group.process_group import ProcessGroup
from hpccoll.group.world import init


def tensor_group(mesh: Mesh) -> ProcessGroup:
    return mesh["tp"]


def data_group(mesh: Mesh) -> ProcessGroup:
    """The ranks that hold the same dense weights, and see different data."""
    # The first look-up of several axes involves the whole mesh, so it is avoided where it can be.
    return mesh["dp", "ep"] if mesh.shape.get("ep", 1) > 1 else mesh["dp"]


def group_or_default(group: object, select: Callable[[Mesh], ProcessGroup]) -> ProcessGroup:
    """None stands for what `select` takes from the default mesh, or without one for the world."""
    if group is None:
        mesh = default_mesh()
        return init() if mesh is None else select(mesh)
    if not isinstance(group, ProcessGroup):
        raise TypeError(f"group must be a ProcessGroup or None, not {type(group).__name__}")
    return group
