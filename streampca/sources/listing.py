"""Listing the data files at a path, in a directory or matching a glob, in natural order."""

import os
import posixpath
import re
import zipfile
from glob import has_magic, translate
from typing import NamedTuple

from streampca.errors import NotFoundError, ReadError, StreamPCAError
from streampca.filesystem.location import ACCESS_DENIED, Location, strip_credentials
from streampca.filesystem.retries import call_with_retries, get_http_status
from streampca.sources.duplicates import check_distinct_names, check_no_link_cycle
from streampca.sources.formats import detect_file_format
from streampca.sources.globbing import match_pattern, split_pattern
from streampca.sources.layouts import (
    HUGGING_FACE_MARKERS,
    check_enclosing_directories,
    check_plain_directory,
    list_names,
)
from streampca.sources.signatures import (
    detect_binary_format,
    detect_delimited_layout,
    is_state_file,
    read_prefix,
)

# These formats store unlabeled arrays, and may be mixed in one directory.
_ARRAY_FORMATS = ("npy", "zarr")
_ZARR_METADATA_NAMES = ("zarr.json", ".zarray", ".zgroup")
# Files with these suffixes are not opened to find out whether they are data.
_NON_DATA_SUFFIX = re.compile(
    r"\.(crc|md5|sha\d+|lock|log|md|rst|html?|xml|json|ya?ml|toml|py|ipynb|sh|pdf|png|jpe?g)$"
)
_UNSUPPORTED_SUFFIX = re.compile(
    r"\.(orc|avro|jsonl|ndjson|xlsx?|grib2?|grb2?|tiff?|mat|mtx|hdf|pkl|pt|safetensors)(\.gz)?$"
    r"|\.[ct]sv\.(lz4|snappy|deflate|br|z|7z)$"
)
_TEMPORARY_SUFFIX = re.compile(
    r"(\.(te?mp|part|partial|filepart|crdownload|inprogress|_copying_|bak|backup|old|orig)|~)$"
)


class DataFile(NamedTuple):
    location: Location
    format_name: str
    # False for a Zarr store whose metadata has not been written yet.
    has_metadata: bool = True


class Listing(NamedTuple):
    files: list[DataFile]
    # The label of each data file that is not read, with the reason.
    skipped: list[str]


def list_files(location: Location) -> Listing:
    """The data files at ``location``: a file, a Zarr store, a directory or a glob."""
    try:
        return call_with_retries(lambda: _Lister().list_location(location))
    except StreamPCAError:
        raise
    except Exception as error:  # Each file system has its own exception types.
        path = getattr(error, "filename", None) if location.is_local else None
        label = location.with_path(path).label if isinstance(path, str) else location.label
        raise ReadError(f"Cannot read {label}: {location.describe_error(error)}") from None


def find_files(location: Location) -> list[DataFile]:
    return list_files(location).files


def would_be_listed(source: Location, path: Location, is_store: bool = False) -> bool:
    """Whether a new file at ``path`` would be listed by the directory or glob ``source``.

    ``is_store``: the new entry is a Zarr directory.
    """
    name = strip_credentials(path.path)
    if not (is_store or path.suffix in (".zarr", ".zip") or detect_file_format(name, named=False)):
        return False
    is_glob = has_magic(source.label) and not source.exists()
    root, segments = split_pattern(source) if is_glob else (source, [])
    if not is_glob and (not root.exists() or root.fs.isfile(root.path) or _is_zarr(root)):
        return False
    # Either path may lead through symbolic links.
    for root_name, full_name in (root.path, path.path), (root.canonical_name, path.canonical_name):
        if root.fs.protocol != path.fs.protocol or not full_name.startswith(f"{root_name}/"):
            continue
        parts = full_name.removeprefix(f"{root_name}/").split("/")
        pattern = re.compile(translate("/".join(segments) or "*", recursive=True))
        allows_underscore = any(segment.startswith("_") for segment in segments)
        for depth in range(1, len(parts) + 1):
            matched = "/".join(parts[:depth])
            hidden = parts[depth:] if allows_underscore else parts
            if pattern.match(matched) and not any(map(_is_hidden, hidden)):
                parents = (root / "/".join(parts[:count]) for count in range(depth, len(parts)))
                return not any(map(_is_zarr, parents))
    return False


class _Lister:
    """The state of one listing."""

    def __init__(self) -> None:
        self._files: dict[str, DataFile] = {}
        self._unrecognized: list[Location] = []
        self._skipped: dict[str, str] = {}

    def list_location(self, location: Location) -> Listing:
        named_format = detect_file_format(strip_credentials(location.path), named=True)
        has_known_suffix = location.suffix == ".zip" or named_format
        if has_known_suffix and location.exists() and location.fs.isfile(location.path):
            self._add_file(location, named_format)
        elif _is_zarr(location):
            return Listing([DataFile(location, "zarr")], [])
        elif location.exists():
            if location.fs.isfile(location.path):
                return Listing([DataFile(location, _detect_named_format(location))], [])
            check_enclosing_directories(location)
            self._add_directory(location)
            self._resolve_unrecognized()
            _check_single_format(location, [*self._files.values()])
        elif has_magic(location.label):
            self._add_glob(location)
            self._resolve_unrecognized()
        else:
            raise location.create_not_found_error()
        files = sorted(self._files.values(), key=_get_natural_sort_key)
        check_distinct_names(file.location for file in files if file.has_metadata)
        skipped = [f"{label} ({reason})" for label, reason in sorted(self._skipped.items())]
        return Listing(files, skipped)

    def _add_file(self, file: Location, format_name: str | None) -> None:
        if format_name:
            self._files[file.path] = DataFile(file, format_name)
        elif file.suffix == ".zip":
            # The central directory of a zip file is written last.
            with file.fs.open(file.path) as handle:
                self._files[file.path] = DataFile(file, "zarr", zipfile.is_zipfile(handle))
        elif _UNSUPPORTED_SUFFIX.search(file.path.lower()):
            self._skipped[file.label] = "its format is not supported"
        elif not _NON_DATA_SUFFIX.search(file.path.lower()):
            self._unrecognized.append(file)

    def _add_entry(self, entry: Location, entry_type: str) -> None:
        """``entry_type`` is fsspec's: "file", "directory", or another value for a link."""
        if entry_type == "file" or (entry_type != "directory" and entry.fs.isfile(entry.path)):
            self._add_file(entry, detect_file_format(strip_credentials(entry.path), named=False))
        elif _is_zarr(entry):
            self._files[entry.path] = DataFile(entry, "zarr")
        elif entry_type == "directory" or entry.fs.isdir(entry.path):
            self._add_directory(entry)
        elif _has_data_suffix(entry):
            raise NotFoundError(f"{entry.label} is a symbolic link whose target does not exist.")
        elif entry.is_local and not os.path.exists(entry.path):
            self._skipped[entry.label] = "it is a symbolic link whose target does not exist"

    def _add_hidden_entry(self, entry: Location, entry_type: str) -> None:
        name = posixpath.basename(entry.path)
        # A "._" file holds the extended attributes of another file, on macOS.
        is_data = _has_data_suffix(entry) and not name.startswith("._")
        if is_data or (entry_type == "directory" and name.startswith("_") and name[-2:] != "__"):
            self._skipped[entry.label] = f"its name starts with {name[0]!r}"

    def _add_directory(self, directory: Location) -> None:
        if directory.is_local:
            check_no_link_cycle(directory.path)
        types = {
            posixpath.basename(path): child["type"]
            for child in directory.fs.ls(directory.path, detail=True)
            if (path := child["name"].rstrip("/")) != directory.path
        }
        check_plain_directory(directory, types)
        file_count, unrecognized_count = len(self._files), len(self._unrecognized)
        for name, entry_type in types.items():
            add = self._add_hidden_entry if _is_hidden(name) else self._add_entry
            add(directory / name, entry_type)
        if directory.suffix == ".zarr" and len(self._files) == file_count:
            self._files[directory.path] = DataFile(directory, "zarr", has_metadata=False)
            # Its files are chunks.
            del self._unrecognized[unrecognized_count:]

    def _add_glob(self, pattern: Location) -> None:
        """Like a shell, skip hidden names, such as our own temporary outputs and Spark's."""
        root, segments = split_pattern(pattern)
        allows_underscore = any(segment.startswith("_") for segment in segments)
        matches = match_pattern(pattern)
        directories: set[str] = set()
        for path, entry_type in matches.items():
            matched, entry = path[len(root.path) :], pattern.with_path(path)
            if "/." in matched:
                continue
            if "/_" in matched and not allows_underscore:
                self._add_hidden_entry(entry, entry_type)
            # "**" matches both a directory and its contents.
            elif posixpath.dirname(path) not in matches:
                self._add_entry(entry, entry_type)
                directories.add(posixpath.dirname(path))
        has_cache_file = any("/cache-" in path for path in matches)
        for directory in map(pattern.with_path, sorted(directories)):
            check_enclosing_directories(directory)
            # A glob can select the current files of a Hugging Face dataset by their names.
            ignored = () if has_cache_file else HUGGING_FACE_MARKERS
            check_plain_directory(directory, {*list_names(directory)}.difference(ignored))

    def _resolve_unrecognized(self) -> None:
        """Read, report or refuse each file that holds data but has no known suffix."""
        first_by_format = {file.format_name: file.location for file in self._files.values()}
        for path, file in sorted({file.path: file for file in self._unrecognized}.items()):
            try:
                prefix = read_prefix(file)
            except FileNotFoundError:
                # A writer has renamed its temporary file.
                continue
            format_name, layout = detect_binary_format(prefix), detect_delimited_layout(prefix)
            if format_name == "hdf5" and "netcdf" in first_by_format:
                format_name = "netcdf"
            if format_name:
                is_same_kind = format_name in first_by_format or not first_by_format
            elif layout:
                csv_file = first_by_format.get("csv")
                is_same_kind = bool(
                    csv_file and detect_delimited_layout(read_prefix(csv_file)) == layout
                )
            else:
                if file.suffix == ".npz" and not is_state_file(prefix):
                    self._skipped[file.label] = "its format is not supported"
                continue
            if _TEMPORARY_SUFFIX.search(path.lower()):
                self._skipped[file.label] = "its suffix marks a temporary file or a backup"
            elif not is_same_kind:
                self._skipped[file.label] = "its suffix is not that of a data file"
            elif format_name and not file.suffix:
                # Hive and Trino write files without a suffix.
                self._files[path] = DataFile(file, format_name)
            else:
                raise StreamPCAError(
                    f"{file.label} holds {format_name or 'csv'} data, but does not have that "
                    "format's suffix. If its rows belong to the data, give it that suffix. If it "
                    "is a copy or is unrelated, move it out of the input."
                )


def _detect_named_format(file: Location) -> str:
    if file.suffix != ".gz" and (format_name := detect_binary_format(read_prefix(file))):
        return format_name
    raise StreamPCAError(
        f"{file.label} has an unsupported file type. The supported types are Zarr "
        f"(also zipped), .npy, .parquet, .arrow, .csv, .tsv, .h5, .nc or .h5ad."
    )


def _get_natural_sort_key(file: DataFile) -> list[str | int]:
    """Sorts part2 before part10."""
    tokens = re.split(r"(\d+)", file.location.path)
    return [int(token) if index % 2 else token for index, token in enumerate(tokens)]


def _check_single_format(directory: Location, files: list[DataFile]) -> None:
    """A file of a second format is more likely a copy or an output than additional rows."""
    first_by_format = {
        "array" if format_name in _ARRAY_FORMATS else format_name: location
        for location, format_name, _ in reversed(files)
    }
    if len(first_by_format) > 1:
        first, second, *_ = sorted(location.label for location in first_by_format.values())
        pattern = f"{posixpath.dirname(first)}/*{posixpath.splitext(first)[1]}"
        raise StreamPCAError(
            f"{directory.label} contains more than one kind of data file, such as {first} and "
            f"{second}. If one kind holds all the rows, select it with a glob, such as "
            f"'{pattern}'. If each kind holds different rows, pass a list of globs."
        )


def _is_zarr(location: Location) -> bool:
    denied = None
    for name in _ZARR_METADATA_NAMES:
        try:
            if (location / name).exists():
                return True
        except ReadError as error:
            # A server that forbids listing, or checks a signed URL, denies every unknown path.
            if get_http_status(error) not in ACCESS_DENIED:
                raise
            denied = error
    if denied and (location.suffix == ".zarr" or not location.exists()):
        raise denied
    return False


def _is_hidden(name: str) -> bool:
    return name.startswith((".", "_"))


def _has_data_suffix(entry: Location) -> bool:
    return entry.suffix in (".zarr", ".zip") or bool(detect_file_format(entry.path, named=False))
