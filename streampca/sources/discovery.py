"""Converting the user's ``data`` argument to a list of sources, or to a stream of batches."""

import logging
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from glob import has_magic
from itertools import chain, islice
from types import ModuleType
from typing import TYPE_CHECKING, Any, TypeIs

import numpy as np

from streampca.batches.devices import is_on_device, unwrap_loader_batch
from streampca.batches.frames import is_frame, is_pandas_frame
from streampca.batches.sparse import is_sparse
from streampca.batches.validation import to_real_array
from streampca.errors import IncompleteError, NotFoundError, StreamPCAError
from streampca.formatting import format_list
from streampca.options import AbsentPolicy
from streampca.options.csv import CsvOptions
from streampca.sources.arrays.axes import SampleDims, check_samples_are_rows
from streampca.sources.arrays.device import create_device_source
from streampca.sources.arrays.memory import create_array_source
from streampca.sources.base import Source
from streampca.sources.capabilities import with_write_state
from streampca.sources.formats import (
    FORMATS,
    OpenRequest,
    detect_object_format,
    import_reader,
    is_instance,
)
from streampca.sources.sparse.memory import create_sparse_source
from streampca.sources.tables.frame import create_frame_source

if TYPE_CHECKING:
    from streampca.sources.listing import DataFile

_REMOTE_OPEN_CONCURRENCY = 16


def is_dask_array(data: object) -> bool:
    return is_instance(data, "dask.array", "Array")


def is_path(data: object) -> bool:
    return isinstance(data, str | os.PathLike)


def is_xarray(data: object) -> bool:
    return is_instance(data, "xarray", "DataArray", "Dataset")


def _is_source(data: object) -> TypeIs[Source]:
    # The attribute test is much faster than a protocol test that fails.
    return hasattr(data, "read_batches") and isinstance(data, Source)


def _has_reader(data: object) -> bool:
    """Whether ``data`` must not be converted to NumPy, which would load it or lose its labels."""
    return is_path(data) or _is_source(data) or detect_object_format(data) is not None


def is_in_memory(data: Any) -> bool:
    """Whether ``data`` is one array or table: not a path, a lazy array or several sources."""
    if isinstance(data, list | tuple):
        return bool(data) and not _has_reader(data[0]) and count_dimensions(data[0]) < 2
    if type(data) is np.ndarray:
        return True
    return not _has_reader(data) and (
        hasattr(data, "__array__") or is_sparse(data) or is_on_device(data)
    )


def count_dimensions(data: Any) -> int:
    if isinstance(data, list | tuple):
        return 1 + (count_dimensions(data[0]) if data else 0)
    return int(getattr(data, "ndim", 2 if hasattr(data, "shape") else 0))


def _is_single_input(data: Any) -> bool:
    return is_in_memory(data) or _has_reader(data)


def peek_source(data: Any) -> tuple[Any, bool]:
    """Equivalent data, and whether it is a stream of batches. If not, it can be opened again."""
    if _is_single_input(data) or isinstance(data, list | tuple):
        return data, False
    if isinstance(data, Mapping | bytes) or not isinstance(data, Iterable):
        raise StreamPCAError(
            f"Cannot read a {type(data).__name__}. Pass a path or URL, a Zarr, Dask or NumPy "
            "array, a data frame, a Source, a list of these, or an iterable of batches."
        )
    items = iter(data)
    head = [*islice(items, 1)]
    # Listing paths or lazy arrays loads no data, but xarray objects may be batches in memory.
    if head and _has_reader(head[0]) and not is_xarray(head[0]):
        return [*head, *items], False
    return chain(head, items), True


def _open_in_memory(
    data: Any, label: str | None, sample_dims: SampleDims, first_row: int = 0
) -> Source:
    """These types are not in `FORMATS`: they are duck-typed, and tested for each batch."""
    if type(data) is not np.ndarray:
        if is_frame(data):
            type_name = "data frame" if is_pandas_frame(data) else type(data).__name__
            return create_frame_source(data, label or f"the {type_name}", sample_dims, first_row)
        if is_sparse(data):
            return create_sparse_source(data, label or "the sparse matrix", sample_dims, first_row)
        if is_on_device(data):
            return create_device_source(data, label or "the array", sample_dims, first_row)
    return create_array_source(data, label or "the array", sample_dims, first_row)


class BatchStream:
    """Batches that can be read once, in order. Each is a source whose rows follow the last's."""

    label = "the stream of batches"

    def __init__(self, batches: Iterator[Any], request: OpenRequest) -> None:
        self._batches, self._request = batches, request

    def __iter__(self) -> Iterator[Source]:
        first_row = 0
        for index, batch in enumerate(self._batches):
            label = f"batch {index} of the stream"
            batch = unwrap_loader_batch(batch, label.capitalize())
            source = self._open_batch(batch, label, first_row)
            first_row = source.info.row_count
            yield source

    def _open_batch(self, batch: Any, label: str, first_row: int) -> Source:
        sample_dims = self._request.sample_dims
        if is_xarray(batch):
            reader = import_reader("xarray", label)
            source: Source = reader.open_object(batch, label, self._request, first_row)[0]
            return source
        if count_dimensions(batch) < 2 and not is_sparse(batch):  # A single row.
            if is_on_device(batch):
                batch = batch[None]
            elif sample_dims in (None, (0,)):
                batch = to_real_array(batch, label).reshape(1, -1)
        return _open_in_memory(batch, label, sample_dims, first_row)


@dataclass
class SourceOpener:
    """Opens data with the options that `OpenRequest` describes.

    If ``unfinished`` is a list, a file that is still being written adds a message to it instead of
    raising `IncompleteError`.
    """

    variable: str | None = None
    storage_options: Mapping[str, Any] | None = None
    unfinished: list[str] | None = None
    default_variable: str | None = None
    sample_dims: SampleDims = None
    absent: AbsentPolicy = "error"
    is_committed: bool = False
    csv_options: CsvOptions | None = None
    allows_missing_rows: bool = False

    @property
    def _request(self) -> OpenRequest:
        return OpenRequest(
            self.variable,
            self.default_variable,
            self.sample_dims,
            is_growing=self.unfinished is not None,
            absent=self.absent,
            is_committed=self.is_committed,
            open_member=self._open_member,
            csv_options=self.csv_options or CsvOptions(),
            allows_missing_rows=self.allows_missing_rows,
        )

    def _open_member(self, data: Any, label: str | None) -> list[Source]:
        return SourceOpener(absent=self.absent, is_committed=self.is_committed).open_one(
            data, label
        )

    def open(self, data: Any) -> list[Source] | BatchStream:
        """Open one input, a list of inputs, or an iterable of batches."""
        data, is_stream = peek_source(data)
        if is_stream:
            return BatchStream(data, self._request)
        if _is_single_input(data):
            sources = self.open_one(data)
        else:
            sources = [
                source
                for index, item in enumerate(data)
                for source in self.open_one(item, f"item {index} of the list")
            ]
        if self.is_committed:
            return [with_write_state(source, "committed") for source in sources]
        return sources

    def open_one(self, data: Any, label: str | None = None) -> list[Source]:
        """Open one input, which gives several sources if it is a directory or a glob."""
        if is_path(data):
            return self._open_path(data)
        if type(data) is not np.ndarray:
            if _is_source(data):
                check_samples_are_rows(self.sample_dims, data.info.label)
                return [data]
            if format_name := detect_object_format(data):
                return self._open_object(data, format_name, label)
        return [_open_in_memory(data, label, self.sample_dims)]

    def _import_reader(self, format_name: str, label: str) -> ModuleType:
        if not FORMATS[format_name].accepts_sample_dims:
            check_samples_are_rows(self.sample_dims, label)
        return import_reader(format_name, label)

    def _open_object(self, data: Any, format_name: str, label: str | None) -> list[Source]:
        label = label or FORMATS[format_name].object_label or f"the {type(data).__name__}"
        reader = self._import_reader(format_name, label)
        return list(reader.open_object(data, label, self._request))

    def _open_path(self, path: Any) -> list[Source]:
        from streampca.filesystem.location import Location
        from streampca.filesystem.prefetch import map_prefetched
        from streampca.sources.listing import list_files

        location = Location.parse(path, self.storage_options)
        files, skipped = list_files(location)
        if skipped:
            report = _report_skipped if self.unfinished is None else _report_skipped_once
            report(location.label, format_list(skipped, 10))
        if not files:
            is_glob = has_magic(location.label)
            if self.unfinished is None and is_glob:
                raise NotFoundError(f"No data file matches {location.label}.")
            if self.unfinished is None:
                raise NotFoundError(f"{location.label} contains no data file.")
            if is_glob:
                self.unfinished.append(f"No data file matches {location.label} yet.")
        concurrency = 1 if location.is_local else _REMOTE_OPEN_CONCURRENCY
        sources = map_prefetched(self._open_file, files, concurrency)
        return [source for source in sources if source is not None]

    def _open_file(self, file: DataFile) -> Source | None:
        location, format_name, has_metadata = file
        try:
            if not has_metadata:
                raise IncompleteError(
                    f"{location.label} is corrupt or still being written: it has no Zarr metadata."
                )
            reader = self._import_reader(format_name, location.label)
            source: Source = reader.open_file(location, self._request)
            return source
        except IncompleteError as error:
            if self.unfinished is None:
                raise
            self.unfinished.append(str(error))
            return None


def _report_skipped(label: str, files: str) -> None:
    logging.getLogger("streampca").warning("Not read from %s: %s.", label, files)


# An update may poll one directory for days.
_report_skipped_once = lru_cache(maxsize=64)(_report_skipped)
