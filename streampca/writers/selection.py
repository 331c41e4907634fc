"""Choosing the writer of scores from the output's suffix."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from streampca.errors import StreamPCAError, create_missing_extra_error
from streampca.filesystem.location import Location
from streampca.sources.base import SourceInfo
from streampca.sources.formats import detect_file_format
from streampca.sources.listing import find_files
from streampca.writers.arrays import NpyWriter, ZarrWriter
from streampca.writers.base import OutputLayout, ScoreWriter
from streampca.writers.sample_coords import SampleCoords, import_xarray

_ARRAY_WRITERS: dict[str, type[NpyWriter | ZarrWriter]] = {
    ".npy": NpyWriter,
    ".zarr": ZarrWriter,
    "": ZarrWriter,
}
_TABLE_SUFFIXES = (".parquet", ".pq", ".parq", ".csv", ".tsv")
_SUFFIX_PATTERN = re.compile(r"(\.[^./]+)?(\.(gz|bz2|xz|zst|zip))?$", re.I)


def create_score_writer(
    output: Location,
    names: list[str],
    dtype: np.dtype[Any],
    layout: OutputLayout,
    *,
    inputs: Sequence[SourceInfo],
    input_root: Location | None,
    has_kept_columns: bool,
    read_labels: Callable[[], SampleCoords | None],
) -> ScoreWriter:
    """If ``input_root`` is a directory that holds all the inputs, a table output mirrors it."""
    files, suffix = _find_relative_paths(input_root, inputs) if input_root else None, output.suffix
    if files and not suffix and all(info.schema.table for info in inputs):
        suffix = ".csv" if all(".csv" in name.lower() for name in files) else ".parquet"
    is_netcdf = detect_file_format(suffix, named=True) == "netcdf"
    if has_kept_columns and (is_netcdf or suffix in _ARRAY_WRITERS):
        raise StreamPCAError(f"keep needs a .parquet or .csv output, not {output.label}.")
    if (is_netcdf or suffix == ".npy") and not output.is_local:
        raise StreamPCAError(
            f"Scores at a URL must be Zarr, Parquet or CSV, but out={output.label!r}. NetCDF and "
            ".npy scores need a local path."
        )
    if is_netcdf:
        import_xarray("h5netcdf")
        from streampca.writers.netcdf import NetcdfWriter

        writer = NetcdfWriter(output, len(names), dtype, layout)
        writer.labels = read_labels()
        return writer
    if suffix in _ARRAY_WRITERS:
        return _ARRAY_WRITERS[suffix](output, len(names), dtype, layout)
    if suffix not in _TABLE_SUFFIXES:
        raise StreamPCAError(
            f"Scores are written to .parquet, .csv, .zarr, .npy or .nc, not to {output.label}."
        )
    try:
        from streampca.writers.tables import TableWriter
    except ModuleNotFoundError:
        raise create_missing_extra_error(f"Writing {output.label}", "tables") from None
    if files:
        files = _replace_suffixes(files, suffix)
    return TableWriter(output, dtype, layout, names, suffix, files)


def _find_relative_paths(root: Location, inputs: Sequence[SourceInfo]) -> list[str] | None:
    """Each input's path within ``root``, or None if that is itself one file or store."""
    prefix = root.label.rstrip("/") + "/"
    if not all(info.label.startswith(prefix) for info in inputs):
        return None
    if len(inputs) == 1 and find_files(root)[0][0].path == root.path:
        return None
    return [info.label.removeprefix(prefix) for info in inputs]


def _replace_suffixes(files: list[str], suffix: str) -> list[str]:
    """If names such as a.csv and a.npy would collide, ``suffix`` is appended to all instead."""
    stems = [_SUFFIX_PATTERN.sub("", name, count=1) for name in files]
    has_collision = max(Counter(stem.lower() for stem in stems).values()) > 1
    return [name + suffix for name in (files if has_collision else stems)]
