"""Open variables and datasets of netCDF4, h5netcdf and SciPy."""

import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from streampca.array_types import Array
from streampca.batches.masks import get_variable_attributes, is_decoded_by_library
from streampca.batches.packing import describe_default_fill, describe_markers
from streampca.batches.valid_range import create_packing, describe_valid_range
from streampca.batches.validation import to_real_array
from streampca.errors import ReadError, StreamPCAError
from streampca.schema.chunks import ChunkBoundaries
from streampca.sources.arrays.axes import Axes, BoxReader
from streampca.sources.arrays.metadata import ArrayMetadata
from streampca.sources.arrays.sliced import SlicedSource
from streampca.sources.base import Source
from streampca.sources.formats import OpenRequest, import_reader, is_instance
from streampca.sources.groups.base import Group, Node, normalize_attribute
from streampca.sources.groups.cf import open_array, open_variable

# The NetCDF C library is not thread-safe.
_LIBRARY_LOCK = threading.Lock()
_DECODING_ATTRIBUTES = ("scale_factor", "add_offset", "_Unsigned")


class VariableGroup(Group):
    """``variables`` are objects of netCDF4 or SciPy, by name."""

    def __init__(self, variables: Mapping[str, Any], label: str, path: str | None) -> None:
        self._variables, self.label, self._path = variables, label, path

    def get_node(self, path: str) -> Node | None:
        if (variable := self._variables.get(path)) is None:
            return None
        attrs = get_variable_attributes(variable)
        if is_decoded_by_library(variable):
            attrs = {key: attrs[key] for key in attrs if key not in _DECODING_ATTRIBUTES}
        dtype = variable.dtype if hasattr(variable, "dtype") else variable.data.dtype
        attrs = {key: normalize_attribute(value) for key, value in attrs.items()}
        return Node(attrs, variable.shape, np.dtype(dtype), variable.dimensions)

    def list_arrays(self) -> list[str]:
        return list(self._variables)

    def load_array(self, path: str) -> Array:
        with _open_reader(self._variables[path], f"{self.label}/{path}") as read_box:
            return read_box(())

    def open_source(self, path: str, axes: Axes, *, is_component: bool = False) -> SlicedSource:
        variable, node, label = self._variables[path], self.get_node(path), f"{self.label}/{path}"
        assert node
        open_reader, dtype, packing = partial(_open_reader, variable, label), node.dtype, None
        layout = variable.chunking() if hasattr(variable, "chunking") else None
        chunk_shape = layout if isinstance(layout, list) else None
        library_markers: tuple[str, ...] = ()
        if dtype.kind in "iuf" and is_decoded_by_library(variable):
            library_markers = describe_valid_range(node.attrs) + describe_markers(node.attrs)
            library_markers += describe_default_fill(node.attrs, dtype)
            dtype = np.dtype(np.float64)
        elif dtype.kind in "iuf":
            with open_reader() as read_box:
                packing = create_packing(
                    node.attrs,
                    dtype,
                    axes.shape,
                    label,
                    read_box,
                    column_count=axes.flat_column_count,
                    chunk_shape=chunk_shape,
                    is_netcdf=True,
                )
        metadata = ArrayMetadata(
            label=label,
            dtype=dtype,
            dependencies=(os.path.realpath(self._path),) if self._path else (),
            chunks=[*map(ChunkBoundaries, chunk_shape)] if chunk_shape else None,
            packing=packing,
        )
        source = SlicedSource.create(metadata, axes, open_reader)
        if library_markers:
            return replace(source, info=replace(source.info, missing_markers=library_markers))
        return source


@contextmanager
def _open_reader(variable: Any, label: str) -> Iterator[BoxReader]:
    def read_box(box: Any) -> Array:
        if not hasattr(variable, "ncattrs"):
            # A view would keep SciPy from closing its memory map.
            return np.array(variable.data[box])
        with _LIBRARY_LOCK:
            values = variable[box or ...]
        is_numeric = np.asarray(values).dtype.kind in "iuf"
        return to_real_array(values, label) if is_numeric else np.asarray(values)

    with _translate_errors(label):
        yield read_box


@contextmanager
def _translate_errors(label: str) -> Iterator[None]:
    try:
        yield
    except StreamPCAError:
        raise
    except (RuntimeError, OSError) as error:
        raise ReadError(
            f"Cannot read {label}: {error}. If its file is closed, reopen it or pass its path."
        ) from None


def open_object(item: Any, label: str, request: OpenRequest) -> list[Source]:
    if is_instance(item, "h5netcdf", "Variable", "Group"):
        # h5netcdf has no public access to the h5py object. A test pins these names.
        try:
            inner = item._h5ds if is_instance(item, "h5netcdf", "Variable") else item._h5group
        except ValueError, KeyError, TypeError:
            inner = None
        return list(import_reader("hdf5", label).open_object(inner, label, request))
    with _translate_errors(label):
        if is_instance(item, "scipy.io", "netcdf_variable"):
            # It knows neither its name nor its file.
            return [open_array(VariableGroup({"": item}, label, None), "", request)]
        dataset = item.group() if is_instance(item, "netCDF4", "Variable") else item
        path = None
        with suppress(ValueError):
            path = dataset.filepath() if hasattr(dataset, "filepath") else dataset.filename
        path = path if isinstance(path, str) and os.path.isfile(path) else None
        group = VariableGroup(dataset.variables, path or label, path)
        if dataset is item:
            return [open_variable(group, request)]
        return [open_array(group, item.name, request)]
