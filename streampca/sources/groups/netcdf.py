"""NetCDF files. Version 4 is HDF5. Version 3 is read directly, at offsets that SciPy finds."""

import tempfile
from functools import partial

from streampca.array_types import Array
from streampca.batches.packing import NETCDF_DEFAULT_FILLS
from streampca.batches.valid_range import create_packing
from streampca.errors import IncompleteError, StreamPCAError
from streampca.filesystem.location import Location
from streampca.sources.arrays.axes import Axes, Box, get_full_box
from streampca.sources.arrays.raw import RawArray, RawFile, open_raw_file
from streampca.sources.arrays.sliced import SlicedSource
from streampca.sources.base import Source
from streampca.sources.formats import OpenRequest, import_reader
from streampca.sources.groups.base import Group, Node
from streampca.sources.groups.cf import open_variable
from streampca.sources.groups.scipy_private_api import NetcdfHeader, parse_netcdf3_header

_MAX_HEADER_BYTES = 2**22


class Netcdf3Group(Group):
    def __init__(self, location: Location, header: NetcdfHeader) -> None:
        self._location, self.label = location, location.label
        self._nodes, self._layouts = header

    def get_node(self, path: str) -> Node | None:
        return self._nodes.get(path)

    def list_arrays(self) -> list[str]:
        return list(self._layouts)

    def load_array(self, path: str) -> Array:
        if shape := self._nodes[path].shape:
            return self._read_box(path, get_full_box(shape))
        scalar = self._get_raw_array(path)
        with scalar._replace(strides=(scalar.dtype.itemsize,)).open_reader() as read_box:
            return read_box((slice(0, 1),)).reshape(())

    def _read_box(self, path: str, box: Box) -> Array:
        with self._get_raw_array(path).open_reader() as read_box:
            return read_box(box)

    def open_source(self, path: str, axes: Axes, *, is_component: bool = False) -> SlicedSource:
        attrs, _, dtype, _ = self._nodes[path]
        label, packing, fill_value = f"{self.label}/{path}", None, None
        if dtype.kind in "iuf":
            read_box = partial(self._read_box, path)
            packing = create_packing(
                attrs,
                dtype,
                axes.shape,
                label,
                read_box,
                column_count=axes.flat_column_count,
                is_netcdf=True,
            )
            fill_value = attrs.get("_FillValue", NETCDF_DEFAULT_FILLS.get(dtype.str[1:]))
            # Some files give integer data a NaN fill value, which no element can hold.
            if dtype.kind != "f" and fill_value != fill_value:
                fill_value = None
        return self._get_raw_array(path).create_source(
            axes,
            label=label,
            location=f"{self._location.canonical_name}::{path}",
            fill_value=fill_value,
            packing=packing,
        )

    def _get_raw_array(self, path: str) -> RawArray:
        return RawArray(self._location, self._nodes[path].dtype, *self._layouts[path])


def _read_header(file: RawFile) -> NetcdfHeader:
    if file.handle:
        return _parse_header(file.location.path, file.location.label)
    # SciPy loads a whole file that it cannot map, so it gets a sparse local copy of the header.
    with tempfile.NamedTemporaryFile() as sparse_copy:
        sparse_copy.write(file.read_prefix(_MAX_HEADER_BYTES))
        sparse_copy.truncate(file.get_size())
        return _parse_header(sparse_copy.name, file.location.label)


def _parse_header(path: str, label: str) -> NetcdfHeader:
    try:
        return parse_netcdf3_header(path)
    except ValueError as error:
        raise IncompleteError(
            f"{label} is corrupt, truncated or still being written: {error}."
        ) from None


def open_file(location: Location, request: OpenRequest) -> Source:
    with open_raw_file(location) as file:
        if (magic := file.read_prefix(4)) == b"CDF\x05":
            raise StreamPCAError(
                f"{location.label} is in the CDF-5 format, which is not supported. Convert it with "
                "nccopy -k nc4, or open it with xarray and pass the Dataset."
            )
        if magic.startswith(b"CDF"):
            return open_variable(Netcdf3Group(location, _read_header(file)), request)
    source: Source = import_reader("hdf5", location.label).open_file(location, request)
    return source
