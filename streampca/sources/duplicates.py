"""Refusing a set of files that holds the same rows twice."""

import os
import re
from collections.abc import Hashable, Iterable
from contextlib import suppress

import numpy as np

from streampca.errors import StreamPCAError
from streampca.filesystem.location import Location
from streampca.schema.row_set import RowSet
from streampca.sources.base import Source, SourceInfo
from streampca.sources.capabilities import prepare_columns
from streampca.sources.formats import FORMATS

_COMPRESSION_SUFFIX = re.compile(r"\.(gz|zst|bz2|xz)$", re.IGNORECASE)
_SUFFIXES = [suffix for entry in FORMATS.values() for suffix in entry.suffixes]
_FORMAT_SUFFIX = re.compile(
    f"({'|'.join(map(re.escape, [*_SUFFIXES, '.zarr', '.zarr.zip', '.zip']))})$", re.IGNORECASE
)


def check_distinct_names(files: Iterable[Location]) -> None:
    """Raise if two listed files differ only in their suffix, as a file and its conversion do."""
    first_by_stem: dict[str, Location] = {}
    for file in files:
        first = first_by_stem.setdefault(_FORMAT_SUFFIX.sub("", file.path), file)
        if first is not file:
            raise _create_same_name_error(first.label, file.label)


def check_no_link_cycle(directory: str) -> None:
    """Raise if a local directory is a symbolic link to one that contains it."""
    if os.path.islink(directory):
        target, parent = map(os.path.realpath, (directory, os.path.dirname(directory)))
        if os.path.commonpath([target, parent]) == target:
            raise StreamPCAError(
                f"{directory} is a symbolic link to {target}, which contains it, so rows would be "
                "counted twice. Remove the link, or pass a list of files."
            )


def check_distinct_sources(sources: Iterable[Source]) -> None:
    """Raise if two sources are one file, links to one file, or a file and its compressed copy."""
    first_by_identity: dict[Hashable, Source] = {}
    sources_by_name: dict[str, list[Source]] = {}
    for source in sources:
        if (location := source.info.location) is None:
            continue
        identity = _get_hard_link_identity(source.info) or location
        if identity in first_by_identity:
            raise StreamPCAError(
                f"{first_by_identity[identity].info.label} and {source.info.label} are the same "
                "source, or links to it, so its rows would be counted twice. Pass it once."
            )
        first_by_identity[identity] = source
        variants = sources_by_name.setdefault(_COMPRESSION_SUFFIX.sub("", location), [])
        for variant in variants:
            if _have_same_first_row(variant, source):
                raise _create_same_name_error(variant.info.label, source.info.label)
        variants.append(source)


def _get_hard_link_identity(info: SourceInfo) -> Hashable:
    """None unless the source is a local file that has rows and several names."""
    path, _, member = str(info.location).partition("::")
    if info.row_count and "://" not in path:
        with suppress(OSError):
            status = os.stat(path)
            if status.st_nlink > 1 and status.st_ino:
                return status.st_dev, status.st_ino, member
    return None


def _have_same_first_row(first: Source, second: Source) -> bool:
    def read_first_row(source: Source) -> bytes:
        positions = source.info.schema.get_numeric_features().positions
        columns = None if positions is None else np.array(positions, np.intp)
        batches = prepare_columns(source, columns).read_batches(RowSet.from_bounds(0, 1), columns)
        return np.asarray(next(batches).values[0], np.float64).tobytes()

    have_rows = first.info.row_count and second.info.row_count
    return bool(have_rows) and read_first_row(first) == read_first_row(second)


def _create_same_name_error(first_label: str, second_label: str) -> StreamPCAError:
    return StreamPCAError(
        f"{first_label} and {second_label} differ only in their suffix, so they probably hold the "
        "same rows, which would be counted twice. If they do, move one out of the input. If they "
        "hold different rows, rename one."
    )
