"""Keeping a Zarr group valid when an array is written into it."""

import json
import posixpath
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

from streampca.errors import WriteError
from streampca.filesystem.atomic import write_atomically
from streampca.filesystem.location import Location
from streampca.filesystem.locks import lock_file
from streampca.filesystem.markers import read_json

_V2_NAMES = (".zarray", ".zgroup", ".zattrs")


class ZarrNode(NamedTuple):
    location: Location
    zarr_format: int
    # Without a shape if it is a group.
    metadata: dict[str, Any]
    attributes: dict[str, Any]


def _read_node(location: Location) -> ZarrNode | None:
    if isinstance(metadata := read_json(location / "zarr.json"), dict):
        return ZarrNode(location, 3, metadata, metadata.get("attributes") or {})
    metadata = read_json(location / ".zgroup") or read_json(location / ".zarray")
    if isinstance(metadata, dict):
        return ZarrNode(location, 2, metadata, read_json(location / ".zattrs") or {})
    return None


def iterate_parent_groups(array: Location) -> Iterator[ZarrNode]:
    """Yield the groups that contain ``array``, innermost first."""
    path = array.path
    # Credentials may be limited to the output's own prefix.
    with suppress(PermissionError):
        while (path := path.rpartition("/")[0]) and (node := _read_node(array.with_path(path))):
            if "shape" in node.metadata:
                return
            yield node


def choose_dimension_names(
    array: Location, group: ZarrNode | None, sizes: dict[str, int | None]
) -> list[str]:
    """Prefix a name that a sibling uses with another size, since xarray could not open both."""
    name, conflicts = posixpath.basename(array.path), set()
    for path in array.fs.ls(group.location.path, detail=False) if group else ():
        sibling = array.with_path(path)
        sibling_name = posixpath.basename(sibling.path)
        if sibling_name != name and sibling_name[0] != "." and (node := _read_node(sibling)):
            dims = node.metadata.get("dimension_names") or node.attributes.get("_ARRAY_DIMENSIONS")
            for dim, size in zip(dims or (), node.metadata.get("shape", ()), strict=False):
                if sizes.get(dim, size) != size:
                    conflicts.add(dim)
    return [f"{name}_{dim}" if dim in conflicts else dim for dim in sizes]


def update_consolidated_metadata(array: Location) -> None:
    """Record ``array`` in each enclosing group that has consolidated metadata.

    Only its own entries change: `zarr.consolidate_metadata` would parse every other member, fail
    on those that it does not support, and include the temporary arrays of concurrent runs.
    """
    members = [array]
    for group in iterate_parent_groups(array):
        document = group.location / ("zarr.json" if group.zarr_format == 3 else ".zmetadata")
        if _get_entries(read_json(document)) is not None:
            _update_document(document, group, members)
        members.append(group.location)


def _get_entries(document: Any) -> Any:
    if not isinstance(document, dict):
        return None
    return (document.get("consolidated_metadata") or document).get("metadata")


def _update_document(location: Location, group: ZarrNode, members: list[Location]) -> None:
    """``members`` are the array, then the groups between it and ``group``."""
    with ExitStack() as stack:
        # The lock serializes concurrent runs, on the file systems that support one.
        with suppress(WriteError):
            stack.enter_context(lock_file(location))
        entries = _get_entries(document := read_json(location))
        array_key = members[0].path.removeprefix(f"{group.location.path}/")
        # The array may have replaced a group.
        for key in [key for key in entries if f"{key}/".startswith(f"{array_key}/")]:
            del entries[key]
        for member in members:
            key = member.path.removeprefix(f"{group.location.path}/")
            if group.zarr_format == 3:
                names_by_key = {key: "zarr.json"}
            else:
                names_by_key = {f"{key}/{name}": name for name in _V2_NAMES}
            for entry_key, name in names_by_key.items():
                if entry_key not in entries and (metadata := read_json(member / name)) is not None:
                    entries[entry_key] = metadata
        # zarr-python needs the members of each group to be adjacent within a level.
        ordered = sorted(entries.items(), key=lambda item: (item[0].count("/"), item[0]))
        entries.clear()
        entries.update(ordered)
        with write_atomically(location) as file:
            file.write(json.dumps(document, indent=2).encode())
