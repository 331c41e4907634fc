"""The check that every output passes before any row is read: it must not destroy data.

It is in this layer because it must know what a listing of the inputs would find.
"""

import os
import posixpath
from collections.abc import Iterable, Sequence
from contextlib import suppress
from glob import has_magic

import numpy as np

from streampca.errors import StreamPCAError, WriteError
from streampca.filesystem.atomic import check_output_directory, translate_write_errors
from streampca.filesystem.location import Location
from streampca.filesystem.markers import (
    OutputKind,
    list_foreign_paths,
    list_relative_paths,
    read_directory_marker,
    read_file_marker,
    read_json,
)
from streampca.formatting import format_list
from streampca.sources.formats import detect_file_format
from streampca.sources.lineage import CONTENT_PROTOCOL, compute_content_name
from streampca.sources.listing import would_be_listed

# The formats of each kind of output that cannot carry a marker.
_UNMARKED_SUFFIXES = {
    "scores": (".npy", ".csv", ".tsv"),
    "export": (".npy", ".csv"),
    "report": (".html", ".htm"),
}
_PROTOCOL_ALIASES = {"s3a": "s3", "gcs": "gs", "az": "abfs", "local": "file"}


def check_output(
    output: Location,
    inputs: Iterable[str],
    kind: OutputKind | None = None,
    *,
    overwrite: bool = False,
    is_directory: bool = False,
    members: Sequence[str] = (),
) -> None:
    """Raise if ``output`` cannot be written, would change ``inputs``, or would replace other data.

    ``inputs`` are the canonical names of the files, arrays, directories and globs that are being
    read or that the model was fitted to. Unless ``overwrite`` is set, an existing output must have
    the marker of ``kind``. A caller that reads the existing file before it writes omits ``kind``.
    ``members`` are the relative paths of the data files that a directory will hold.
    """
    if not isinstance(overwrite, bool):
        raise StreamPCAError(f"overwrite must be True or False, not {overwrite!r}.")
    with translate_write_errors(output):
        check_not_input(output, inputs, is_directory, members)
        check_output_directory(output)
        if (kind or output.is_local) and output.exists():
            _check_replaceable(output.resolve_links(), kind, overwrite, is_directory)


def check_not_input(
    output: Location, inputs: Iterable[str], is_directory: bool = False, members: Sequence[str] = ()
) -> None:
    """The part of `check_output` that compares the output with the inputs."""
    target = _normalize_name(output.canonical_name)
    names = [*dict.fromkeys(map(_normalize_name, inputs))]
    # A listing finds a symbolic link under its own name, wherever it points.
    directory, basename = os.path.split(output.path)
    link = os.path.join(os.path.realpath(directory), basename) if output.is_local else target
    has_hard_links = os.path.isfile(target) and os.stat(target).st_nlink > 1
    if any(name.startswith(CONTENT_PROTOCOL) for name in names) and _identify_npy(target) in names:
        raise _create_input_error(output, target)
    for name in names:
        # The other names of one file are hard links, or differ in case on macOS and Windows.
        may_be_alias = has_hard_links or name.lower() == target.lower()
        if name == target or _contains(target, name) or (may_be_alias and _is_same(name, target)):
            raise _create_input_error(output, name)
        if not (has_magic(name) or _contains(name, target) or _contains(name, link)):
            continue
        if name.rpartition("://")[0] != target.rpartition("://")[0]:
            continue
        container = _locate(name, output)
        if _contains(name, target) and _is_read_from_zarr(container, output, names):
            raise _create_input_error(output, name)
        for location in (_locate(path, output) for path in {target, link}):
            if would_be_listed(container, location, is_directory) or any(
                would_be_listed(container, location / member) for member in members
            ):
                raise StreamPCAError(
                    f"The output {output.label} is also an input: the next listing of {name} would "
                    "read it as data. Choose an output path outside it."
                )


def _normalize_name(name: str) -> str:
    """Reduce a canonical name to that of its file, in one spelling for each URL."""
    protocol, separator, path = name.split("::")[0].partition("://")
    if not separator:
        return protocol
    protocol = _PROTOCOL_ALIASES.get(protocol, protocol)
    if protocol == "file":
        return os.path.realpath(path)
    return f"{protocol}://{posixpath.normpath(path).lstrip('/')}"


def _locate(name: str, output: Location) -> Location:
    """Return the location of a normalized name in the file system of ``output``."""
    if "://" not in name:
        return Location.parse(name)
    root = "/" * output.path.startswith("/")
    return Location(output.fs, root + name.partition("://")[2], name)


def _contains(directory: str, path: str) -> bool:
    return path.startswith(directory.rstrip("/") + "/")


def _identify_npy(path: str) -> str | None:
    if os.path.isfile(path):
        with suppress(OSError, ValueError):
            return compute_content_name(np.lib.format.open_memmap(path, "r"))
    return None


def _is_same(first: str, second: str) -> bool:
    with suppress(OSError):
        return os.path.samefile(first, second)
    return False


def _get_zarr_node_type(directory: Location) -> str | None:
    if isinstance(metadata := read_json(directory / "zarr.json"), dict):
        return str(metadata.get("node_type"))
    if (directory / ".zarray").exists():
        return "array"
    return "group" if (directory / ".zgroup").exists() else None


def _is_read_from_zarr(container: Location, output: Location, names: list[str]) -> bool:
    """Whether ``output``, which is inside the input ``container``, may be data that is read."""
    if (node_type := _get_zarr_node_type(container)) != "group":
        return node_type == "array"
    # If no element of the group is named, any of them but an earlier output may be the input.
    if any(_contains(container.label, name) for name in names) or not output.exists():
        return False
    return not (output.fs.isdir(output.path) and read_directory_marker(output))


def _create_input_error(output: Location, name: str) -> StreamPCAError:
    return StreamPCAError(
        f"The output {output.label} is also an input, or would change the input {name}, which is "
        "being read or which the model was fitted to. Choose another output path."
    )


def _check_replaceable(
    output: Location, kind: OutputKind | None, overwrite: bool, is_directory: bool
) -> None:
    details = output.fs.info(output.path)
    if details["type"] != ("directory" if is_directory else "file"):
        found = "a file, not a directory" if is_directory else "a directory or device, not a file"
        raise WriteError(f"{output.label} is {found}. Choose another output path.")
    if kind is None:
        return
    if is_directory:
        if (marker := read_directory_marker(output)) == kind:
            return
        if not overwrite and (foreign_paths := list_foreign_paths(output)):
            raise WriteError(
                f"{output.label} is an earlier scores output, but also holds "
                f"{format_list(foreign_paths, 3)}, which streampca did not write. Move the added "
                "files out of it, or choose another output path."
            )
        found = _describe_dataset_directory(output)
        if not found:
            return
    elif overwrite or not details["size"] or output.suffix in _UNMARKED_SUFFIXES.get(kind, ()):
        return
    else:
        marker, found = read_file_marker(output), "exists"
    if marker != kind and not overwrite:
        origin = f"it has the marker {marker!r}" if marker else "it has no streampca marker"
        raise WriteError(
            f"{output.label} {found} and is not an earlier {kind} output: {origin}. Pass "
            "overwrite=True to replace it, or choose another output path."
        )


def _describe_dataset_directory(output: Location) -> str:
    """Return "" for an empty directory. Raise unless it is one dataset, whatever ``overwrite``."""
    if node_type := _get_zarr_node_type(output):
        return "is a Zarr array" if node_type == "array" else "is a group, not a Zarr array,"
    paths = list_relative_paths(output)
    if other_paths := [
        path
        for path in paths
        if detect_file_format(path, named=False) not in ("parquet", "csv")
        and not posixpath.basename(path).startswith(("_", "."))
    ]:
        raise WriteError(
            f"{output.label} holds {format_list(other_paths, 3)} and is not a Zarr array or a "
            "directory of tables, so it will not be replaced. Choose another output path, or "
            "move those files out of it."
        )
    return f"holds {format_list(paths, 3)}" if paths else ""
