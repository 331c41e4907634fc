"""xarray objects: in memory, opened lazily, or backed by Dask."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from streampca.batches.packing import Packing, describe_markers
from streampca.errors import ReadError, StreamPCAError
from streampca.schema.chunks import ChunkBoundaries
from streampca.schema.samples import CoordinateArray
from streampca.sources.arrays.axes import Axes, BoxReader
from streampca.sources.arrays.memory import create_array_source
from streampca.sources.arrays.metadata import ArrayMetadata
from streampca.sources.arrays.sliced import SlicedSource
from streampca.sources.base import Source
from streampca.sources.capabilities import replace_info
from streampca.sources.formats import OpenRequest, is_instance
from streampca.sources.groups.base import Node
from streampca.sources.groups.cf import create_unknown_array_error, select_data_variable
from streampca.sources.groups.coordinates import TimeCoordinate, attach_metadata, find_scalar_time
from streampca.sources.groups.times import get_calendar
from streampca.sources.guard.private_api import guard_variable

# The names that xarray gives to an unnamed array: its Dask key, or a placeholder in a file.
_GENERATED_NAME = re.compile(r".*-[0-9a-f]{32}|__xarray_dataarray_variable__")


def select_data_array(data: Any, label: str, request: OpenRequest) -> Any:
    """``data`` if it is a DataArray, or else the requested variable of the Dataset."""
    if not is_instance(data, "xarray", "Dataset"):
        if request.variable and data.name not in (None, request.variable):
            raise create_unknown_array_error(label, request.variable, [str(data.name)])
        return data
    keys = {str(key): key for key in data.variables}
    if not (name := request.variable or request.default_variable):
        nodes = {
            str(key): Node(array.encoding | array.attrs, array.shape, array.dtype, array.dims)
            for key, array in data.variables.items()
        }
        root_attrs = {"coordinates": " ".join(map(str, data.coords))}
        name = select_data_variable(nodes, request, label, root_attrs)
    if name not in keys:
        raise create_unknown_array_error(label, name, sorted(keys))
    return data[keys[name]]


def open_object(
    data: Any, label: str, request: OpenRequest, first_row: int | None = None
) -> list[Source]:
    """If ``first_row`` is given, ``data`` is a batch of a stream that starts at that row."""
    array = select_data_array(data, label, request)
    dims = tuple(map(str, array.dims))
    if time := find_scalar_time(_ArrayCoordinates(array), dims, request.sample_dims):
        if not array.chunks:
            # Adding a dimension loads the values, after which they could not be checked.
            guarded = guard_variable(array.variable, Axes(array.shape), request)
            array = array.copy(deep=False, data=guarded.data)
        array, dims = array.expand_dims(time), (time, *dims)
    axes = Axes.from_shape(array.shape, request.sample_dims, label, dims)
    # The packing attributes are present only if xarray was told not to apply them. A valid range
    # is not applied, since it stays in the attributes of unpacked values and of anomalies.
    packing = Packing.from_attributes(array.attrs, array.dtype, label=label)
    variable = array.variable if array.chunks else guard_variable(array.variable, axes, request)
    source: Source
    if array.chunks is not None and first_row is None:
        from streampca.sources.dask.array import open_dask_array

        blocks = array.data
        if packing:
            blocks = blocks.map_blocks(packing.unpack, dtype=np.float64).astype(np.float64)
        source = open_dask_array(blocks, label, axes.samples, request)
    elif first_row is not None or (is_loaded(array.variable) and not packing):
        values = packing.unpack(variable.to_numpy()) if packing else variable.to_numpy()
        source = create_array_source(values, label, axes.samples, first_row or 0)
    else:
        source = _create_lazy_source(variable, axes, label, packing)
    if isinstance(file := array.encoding.get("source") or data.encoding.get("source"), str):
        dependency = file if "://" in file else os.path.realpath(file)
        source = replace_info(source, dependencies=(dependency,))
    if markers := describe_markers(array.encoding | array.attrs):
        source = replace_info(source, missing_markers=markers)
    name = array.name if isinstance(array.name, str) else ""
    name = "" if _GENERATED_NAME.fullmatch(name) else name
    return [attach_metadata(source, axes, name, array.attrs, _ArrayCoordinates(array))]


def is_loaded(variable: Any) -> bool:
    """xarray's public API cannot tell this without loading.

    `tests/sources/test_private_apis.py` pins it.
    """
    return bool(variable._in_memory)


def _create_lazy_source(variable: Any, axes: Axes, label: str, packing: Packing | None) -> Source:
    """xarray reads a slice of a lazy variable without loading the rest."""
    chunks = None
    if sizes := variable.encoding.get("preferred_chunks"):
        chunks = [ChunkBoundaries(int(np.max(sizes.get(dim, 1)))) for dim in variable.dims]
    metadata = ArrayMetadata(
        label=label, dtype=variable.dtype, chunks=chunks, packing=packing, seconds_per_read=5e-4
    )
    return SlicedSource.create(metadata, axes, partial(_open_reader, variable, label))


@contextmanager
def _open_reader(variable: Any, label: str) -> Iterator[BoxReader]:
    try:
        yield lambda box: variable[box].to_numpy()
    except StreamPCAError:
        raise
    except Exception as error:  # Each backend has its own exception types.
        raise ReadError(f"Cannot read {label}: {error}") from None


class _ArrayCoordinates(NamedTuple):
    array: Any

    def load(self, sizes: dict[str, int]) -> dict[str, CoordinateArray]:
        return {
            str(name): CoordinateArray(dims, coordinate.to_numpy(), dict(coordinate.attrs))
            for name, coordinate in self.array.coords.variables.items()
            if (dims := tuple(map(str, coordinate.dims))) and {*dims} <= {*sizes}
        }

    def get_attrs(self, dim: str) -> Mapping[str, Any]:
        coordinate = self.array.coords.variables.get(dim)
        return {} if coordinate is None else dict(coordinate.attrs)

    def list_times(self) -> dict[str, TimeCoordinate]:
        times = {}
        for name, coordinate in self.array.coords.variables.items():
            # Only the values of a coordinate of objects tell whether they are cftime dates.
            is_loadable = coordinate.dtype.kind in "MO" and not coordinate.chunks
            values = np.asarray(coordinate[(slice(1),) * coordinate.ndim]) if is_loadable else None
            if calendar := get_calendar(coordinate.attrs, values):
                times[str(name)] = TimeCoordinate(tuple(map(str, coordinate.dims)), calendar)
        return times
