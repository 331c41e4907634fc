"""Parsing a NetCDF-3 header with SciPy, whose public API exposes neither offsets nor attributes.

This is every use of SciPy's internals in the readers. `tests/sources/test_private_apis.py` pins it.
"""

from typing import Any, NamedTuple

from scipy.io import netcdf_file

from streampca.sources.groups.base import Node, normalize_attribute


class NetcdfHeader(NamedTuple):
    """``nodes`` includes the root, at ``""``. ``layouts`` has the offsets and strides."""

    nodes: dict[str, Node]
    layouts: dict[str, tuple[int, tuple[int, ...]]]


def parse_netcdf3_header(path: str) -> NetcdfHeader:
    """Raises ValueError if the file is corrupt or truncated. No map of it stays open."""
    with open(path, "rb") as handle:
        # If the constructor raised, there would be no object through which to close the map.
        dataset = netcdf_file.__new__(netcdf_file)
        try:
            dataset.__init__(handle, mmap=True, maskandscale=False)
            header, message = _extract_header(dataset), ""
        except (ValueError, IndexError, TypeError, KeyError) as error:
            header, message = None, str(error)
        # The map must have no views when it is closed, and the exception's frames held some.
        dataset.close()
    if header is None:
        raise ValueError(message)
    return header


def _extract_header(dataset: Any) -> NetcdfHeader:
    header = NetcdfHeader({"": Node(_get_attributes(dataset))}, {})
    for name, variable in dataset.variables.items():
        data = variable.data
        header.nodes[name] = Node(
            _get_attributes(variable), data.shape, data.dtype, variable.dimensions
        )
        header.layouts[name] = data.ctypes.data - dataset._mm_buf.ctypes.data, data.strides
    return header


def _get_attributes(item: Any) -> dict[str, Any]:
    return {key: normalize_attribute(value) for key, value in item._attributes.items()}
