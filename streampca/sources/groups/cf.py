"""Selecting the data variable of a group, by the CF conventions."""

import posixpath
from collections.abc import Callable, Mapping
from typing import Any

from streampca.errors import StreamPCAError
from streampca.filesystem.markers import MARKER_KEY
from streampca.formatting import format_list
from streampca.sources.arrays.axes import Axes
from streampca.sources.arrays.single_sample import SingleSampleSource
from streampca.sources.base import Source
from streampca.sources.formats import OpenRequest
from streampca.sources.groups.base import Group, Node
from streampca.sources.groups.coordinates import (
    StoredCoordinates,
    attach_metadata,
    find_scalar_time,
)

# The attributes in which a variable names the auxiliary variables that describe it.
_REFERENCE_ATTRIBUTES = ("coordinates", "bounds", "climatology", "grid_mapping", "cell_measures")


def open_variable(group: Group, request: OpenRequest) -> Source:
    path = (request.variable or request.default_variable or "").strip("/")
    if not path:
        nodes = {
            name: node for name in sorted(group.list_arrays()) if (node := group.get_node(name))
        }
        root = group.get_node("")
        path = select_data_variable(nodes, request, group.label, root.attrs if root else {})
    return open_array(group, path, request)


def open_array(group: Group, path: str, request: OpenRequest) -> Source:
    if (node := group.get_node(path)) is None or node.shape is None:
        raise create_unknown_array_error(group.label, path, sorted(group.list_arrays()))
    label = f"{group.label}/{path}" if path else group.label
    coordinates = StoredCoordinates(group, path, node)
    # Only a variable with named dimensions has a name that says what it measures.
    variable = posixpath.basename(path) if node.dims else None
    if time := find_scalar_time(coordinates, node.dims, request.sample_dims):
        table = group.open_source(path, Axes.from_shape(node.shape, None, label, node.dims))
        source: Source = SingleSampleSource.create(table)
        axes = Axes((1, *node.shape), (0,), (time, *(node.dims or ())))
    else:
        axes = Axes.from_shape(node.shape, request.sample_dims, label, node.dims)
        source = group.open_source(path, axes)
    return attach_metadata(source, axes, variable, node.attrs, coordinates)


def create_unknown_array_error(label: str, name: str, arrays: list[str]) -> StreamPCAError:
    known = f"Its arrays are {format_list(arrays, 12)}." if any(arrays) else "It is not a group."
    return StreamPCAError(f"{label} has no array named {name!r}. {known}")


def select_data_variable(
    nodes: Mapping[str, Node], request: OpenRequest, label: str, root_attrs: Mapping[str, Any]
) -> str:
    """The path of the one array in ``nodes`` that can be the data."""
    auxiliary_names = {
        name
        for attrs in (root_attrs, *(node.attrs for node in nodes.values()))
        for key in _REFERENCE_ATTRIBUTES
        for name in str(attrs.get(key, "")).split()
    }
    requested_dims = {dim for dim in request.sample_dims or () if isinstance(dim, str)}

    def is_data(path: str, node: Node) -> bool:
        name = posixpath.basename(path)
        is_bounds = name.endswith(("_bnds", "_bounds")) and node.dims is not None
        return not (is_bounds or name in auxiliary_names or name in (node.dims or ()))

    predicates: list[Callable[[str, Node], bool]] = [
        lambda _, node: node.dtype.kind in "biuf",
        is_data,
        lambda _, node: node.shape != (),
        lambda _, node: MARKER_KEY not in node.attrs,
        lambda _, node: len(node.shape or ()) != 1,
        lambda _, node: requested_dims <= {*(node.dims or ())},
    ]
    # Only `is_data` is a requirement. Any other predicate is ignored if no array satisfies it.
    for predicate in predicates:
        matches = {path: node for path, node in nodes.items() if predicate(path, node)}
        nodes = matches if matches or predicate is is_data else nodes
    if len(nodes) > 1:
        raise StreamPCAError(
            f"{label} has several arrays: {format_list([*nodes], 12)}. Select one with variable=."
        )
    if not nodes:
        raise StreamPCAError(
            f"{label} has no data array. To read a coordinate or bounds array, name it with "
            "variable=."
        )
    return next(iter(nodes))
