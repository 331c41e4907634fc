"""Refusing an option that none of a job's sources can use. A saved one applies where it can."""

from collections.abc import Sequence
from typing import Any

from streampca.errors import StreamPCAError
from streampca.options import Options
from streampca.sources.base import Source
from streampca.sources.discovery import is_dask_array, is_in_memory
from streampca.sources.formats import detect_file_format, is_instance


def check_options_apply(options: Options, sources: Sequence[Source]) -> None:
    if options.csv_options is not None and "csv" not in map(_detect_format, sources):
        raise StreamPCAError(
            f"csv_options applies to CSV files, but {sources[0].info.label} is not one. Omit it."
        )
    if options.variable is not None and all(
        source.info.schema.table is not None or _detect_format(source) == "npy"
        for source in sources
    ):
        raise _create_variable_error(options.variable, sources[0].info.label)


def check_variable_applies(options: Options, data: Any) -> None:
    """The same check for array objects, whose sources do not show that they had no container."""
    if options.variable is None:
        return
    items = data if isinstance(data, list | tuple) and not is_in_memory(data) else [data]
    if items and all(map(_is_array, items)):
        raise _create_variable_error(options.variable, f"the {type(items[0]).__name__}")


def _is_array(data: Any) -> bool:
    is_stored = is_instance(data, "zarr", "Array") or is_instance(data, "h5py", "Dataset")
    return is_stored or is_dask_array(data) or is_in_memory(data)


def _detect_format(source: Source) -> str | None:
    return detect_file_format(source.info.location or "", named=True)


def _create_variable_error(variable: str, label: str) -> StreamPCAError:
    return StreamPCAError(
        f"variable={variable!r} selects one of several named arrays, but {label} has none. "
        "Omit it, or select columns with columns=."
    )
