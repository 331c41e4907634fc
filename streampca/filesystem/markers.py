"""The marker by which an earlier output is recognized, in each format that can carry one."""

import io
import json
import zipfile
from contextlib import suppress
from typing import IO, Any, Literal

import numpy as np

from streampca.filesystem.location import Location

OutputKind = Literal["state", "scores", "export", "report"]

# The name of the Zarr attribute, NetCDF property or Parquet metadata key that holds the kind.
MARKER_KEY = "streampca_output"
# Lists the files of an output directory. Readers skip this name.
FILE_LIST_NAME = "_streampca.json"
# Exists while objects are copied to a remote output, whose own marker may then be absent.
INCOMPLETE_NAME = "_streampca.incomplete"
_NETCDF_PROVENANCE = "_NCProperties"
# The other kinds of state file are checkpoints and cursors.
_SAVED_STATE_KINDS = ("moments", "accumulator", "model")


def mark_archive(contents: io.BytesIO, kind: OutputKind) -> None:
    """Mark a .npz file through its zip comment, which leaves its array names unchanged."""
    with zipfile.ZipFile(contents, "a") as archive:
        archive.comment = f"{MARKER_KEY}={kind}".encode()


def mark_netcdf(file: str | io.BytesIO, kind: OutputKind) -> None:
    """Mark a NetCDF-4 file in its provenance, which readers hide and so do not copy to others."""
    import h5py

    with h5py.File(file, "r+") as handle:
        properties = bytes(handle.attrs[_NETCDF_PROVENANCE])
        handle.attrs[_NETCDF_PROVENANCE] = np.bytes_(properties + f",{MARKER_KEY}={kind}".encode())


def read_json(location: Location) -> Any:
    """Return None if the file does not exist or is not JSON."""
    with suppress(FileNotFoundError, NotADirectoryError, IsADirectoryError, ValueError):
        return json.loads(location.fs.cat_file(location.path))
    return None


def list_relative_paths(directory: Location) -> list[str]:
    return [path.removeprefix(f"{directory.path}/") for path in directory.fs.find(directory.path)]


def list_foreign_paths(directory: Location) -> list[str] | None:
    """The files that the directory's file list omits, or None if it has no file list."""
    if not isinstance(names := read_json(directory / FILE_LIST_NAME), list):
        return None
    return sorted({*list_relative_paths(directory)} - {FILE_LIST_NAME, *map(str, names)})


def read_directory_marker(directory: Location) -> str | None:
    if (directory / INCOMPLETE_NAME).exists():
        return "scores"
    if (foreign_paths := list_foreign_paths(directory)) is not None:
        return None if foreign_paths else "scores"
    metadata = read_json(directory / "zarr.json")
    attributes = metadata.get("attributes") if isinstance(metadata, dict) else None
    attributes = attributes or read_json(directory / ".zattrs")
    return attributes.get(MARKER_KEY) if isinstance(attributes, dict) else None


def read_file_marker(location: Location) -> str | None:
    """The format is detected from the contents, because a state file may have any suffix."""
    with location.fs.open(location.path, "rb") as file:
        signature = file.read(16)
        file.seek(0)
        # A corrupt file raises many exception types, and has no marker.
        with suppress(Exception):
            if signature.startswith(b"PK"):
                return _read_archive_marker(file)
            if signature.startswith(b"PAR1"):
                from pyarrow import parquet

                return str(parquet.read_metadata(file).metadata[MARKER_KEY.encode()].decode())
            if signature.startswith(b"\x89HDF"):
                import h5py

                with h5py.File(file, "r") as handle:
                    properties = bytes(handle.attrs[_NETCDF_PROVENANCE]).decode().split(",")
                return dict(item.split("=", 1) for item in properties).get(MARKER_KEY)
    return "report" if signature.lower().startswith(b"<!doctype html") else None


def _read_archive_marker(file: IO[bytes]) -> str | None:
    with zipfile.ZipFile(file) as archive:
        key, _, kind = archive.comment.decode().partition("=")
        if key == MARKER_KEY:
            return kind
        if "format_version.npy" not in archive.namelist():
            return None
        with archive.open("header.npy") as member:
            header = json.loads(np.lib.format.read_array(member, allow_pickle=False).tobytes())
    return "state" if header["kind"] in _SAVED_STATE_KINDS else "checkpoint or cursor"
