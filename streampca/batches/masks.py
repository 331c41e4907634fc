"""Reading the objects whose missing values ``np.asarray`` would turn into data."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from streampca.batches.packing import Packing
from streampca.batches.valid_range import create_packing

_LIBRARIES = ("netCDF4", "h5netcdf", "xarray")


def _is_variable_type(kind: type) -> bool:
    is_library_type = kind.__module__.partition(".")[0] in _LIBRARIES
    is_array = kind.__name__.endswith(("Variable", "DataArray"))
    return (is_library_type and is_array) or kind.__name__ == "netcdf_variable"


def has_mask(data: Any) -> bool:
    """Whether ``data`` is, or is a nested list with, a masked array or a variable."""
    if not isinstance(data, list | tuple):
        return isinstance(data, np.ma.MaskedArray) or _is_variable_type(type(data))
    kinds = {*map(type, data)}
    if any(issubclass(kind, np.ma.MaskedArray) or _is_variable_type(kind) for kind in kinds):
        return True
    # Rows of numbers are not searched, which would double the time to convert them.
    first = data[0] if data else None
    is_nested = isinstance(first, list | tuple) and bool(first) and not np.isscalar(first[0])
    return is_nested and any(map(has_mask, data))


def get_variable_attributes(variable: Any) -> Mapping[str, Any]:
    if hasattr(variable, "ncattrs"):
        return {key: variable.getncattr(key) for key in variable.ncattrs()}
    # SciPy has no public list of the attributes.
    attributes: Mapping[str, Any] = getattr(variable, "attrs", None) or getattr(
        variable, "_attributes", {}
    )
    return attributes


def is_decoded_by_library(variable: Any) -> bool:
    """Whether indexing a netCDF4 variable masks or scales its values, as it does by default."""
    if not hasattr(variable, "ncattrs"):
        return False
    is_packed = bool({"scale_factor", "add_offset", "_Unsigned"} & {*variable.ncattrs()})
    return bool(variable.mask or (variable.scale and is_packed))


def read_variable(variable: Any, label: str) -> Any:
    """The values of a variable of netCDF4, h5netcdf, SciPy or xarray: masked, or with NaN."""
    if is_decoded_by_library(variable):
        return variable[...]
    is_xarray = type(variable).__module__.startswith("xarray")
    is_scipy = type(variable).__name__ == "netcdf_variable"
    values = np.asarray(variable if is_xarray else variable.data if is_scipy else variable[...])
    if values.dtype.kind not in "iuf":
        return values
    values = values.astype(values.dtype.newbyteorder("="), copy=False)
    attributes = get_variable_attributes(variable)
    if is_xarray:
        packing = Packing.from_attributes(attributes, values.dtype, label=label)
    else:
        packing = create_packing(
            attributes, values.dtype, values.shape, label, values.__getitem__, is_netcdf=True
        )
    return packing.unpack(values) if packing else values
