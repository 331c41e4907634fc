"""The dimensions and coordinates that a source's columns were flattened from."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from streampca.array_types import Array, FloatArray, IndexArray
from streampca.errors import StreamPCAError
from streampca.formatting import format_list
from streampca.schema.labels import Labels, find_label_indices, wrap_longitudes

DEGREES_NORTH, DEGREES_EAST = "degrees_north", "degrees_east"
_LATITUDE_UNITS = (DEGREES_NORTH, "degree_north", "degree_n", "degrees_n", "degreen", "degreesn")
_LATITUDE_NAMES = ("lat", "latitude", "lats", "nav_lat", "xlat", "geolat", "tlat")
_LONGITUDE_UNITS = (DEGREES_EAST, "degree_east", "degree_e", "degrees_e", "degreee", "degreese")
_LONGITUDE_NAMES = ("lon", "longitude", "lons", "nav_lon", "xlong", "geolon", "tlon", "tlong")
_PROJECTED_NAMES = ("rlat", "rlon", "easting", "northing", "south_north", "west_east")
_SPATIAL_STANDARD_NAMES = (
    "latitude",
    "longitude",
    "grid_latitude",
    "grid_longitude",
    "projection_x_coordinate",
    "projection_y_coordinate",
    "projection_x_angular_coordinate",
    "projection_y_angular_coordinate",
)


def is_spatial_axis(dim: str, attrs: Mapping[str, Any], dims: tuple[str, ...]) -> bool:
    """Whether ``dim``, one of ``dims``, is horizontal. ``attrs`` are those of its coordinate."""
    return (
        dim.lower() in _LATITUDE_NAMES + _LONGITUDE_NAMES + _PROJECTED_NAMES
        # Without the other, x or y is a generic name.
        or (dim.lower() in ("x", "y") and {"x", "y"} <= {*map(str.lower, dims)})
        or str(attrs.get("units")).lower() in _LATITUDE_UNITS + _LONGITUDE_UNITS
        or str(attrs.get("standard_name")) in _SPATIAL_STANDARD_NAMES
        or str(attrs.get("axis")).upper() in ("X", "Y")
    )


@dataclass(frozen=True)
class Coordinate:
    """``values`` are numbers or text, flattened in C order over ``dims``."""

    name: str
    dims: tuple[str, ...]
    values: tuple[Any, ...]
    units: str = ""

    @property
    def is_longitude(self) -> bool:
        """Whether values that differ by 360 are the same point."""
        units = self.units.lower()
        is_named = self.name.lower() in _LONGITUDE_NAMES and units[:3] in ("", "deg")
        is_numeric = bool(self.values) and not isinstance(self.values[0], str)
        return is_numeric and (is_named or units in _LONGITUDE_UNITS)


@dataclass(frozen=True)
class Grid:
    """The columns, in C order, as an array of ``shape``. A plain array has no ``dims``."""

    shape: tuple[int, ...]
    dims: tuple[str, ...] | None = None
    coords: tuple[Coordinate, ...] = ()

    def find_permutation(self, other: Grid, other_label: str, label: str) -> IndexArray | None:
        """The column of ``other`` for each point of this grid, or None if the order is the same.

        Dimensions are matched by name, or by position if their names differ, and points by their
        coordinates. The labels name the two grids in errors.
        """
        if self == other:
            return None
        axes = self._match_axes(other, other_label, label)
        if not (self.dims and other.dims):
            return None
        columns = np.arange(np.prod(other.shape)).reshape(other.shape).transpose(axes)
        for axis, (dim, other_axis) in enumerate(zip(self.dims, axes, strict=True)):
            expected, actual = (
                self.get_coordinate(dim),
                other.get_coordinate(other.dims[other_axis]),
            )
            if (
                expected
                and actual
                and expected.values != actual.values
                and len(expected.dims + actual.dims) == 2
            ):
                columns = columns.take(_match_values(expected, actual, other_label, label), axis)
        for expected in self.coords:
            if expected.name not in self.dims and (actual := other.get_coordinate(expected.name)):
                _check_values_match(
                    expected,
                    self.broadcast_coordinate(expected),
                    other.broadcast_coordinate(actual).take(columns),
                    other_label,
                    label,
                )
        permutation = columns.ravel()
        return None if (np.diff(permutation) == 1).all() else permutation

    def _match_axes(self, other: Grid, other_label: str, label: str) -> list[int]:
        """The axis of ``other`` that corresponds to each axis of this grid."""
        axes = list(range(len(other.shape)))
        if (dims := self.dims) and (other_dims := other.dims):
            if {*dims} == {*other_dims}:
                axes = [other_dims.index(dim) for dim in dims]
            elif any(dims.index(dim) != other_dims.index(dim) for dim in {*dims} & {*other_dims}):
                raise StreamPCAError(
                    f"The samples of {other_label} have the dimensions {format_list(other_dims)}, "
                    f"but those of {label} have {format_list(dims)}. Check sample_dims, or fit "
                    "a new state."
                )
        if self.shape != tuple(other.shape[axis] for axis in axes):
            raise StreamPCAError(
                f"The samples of {other_label} have shape {other.shape}, but those of {label} have "
                f"{self.shape}."
            )
        return axes

    def get_coordinate(self, name: str) -> Coordinate | None:
        return next((coordinate for coordinate in self.coords if coordinate.name == name), None)

    def broadcast_coordinate(self, coordinate: Coordinate) -> Array:
        """The value of ``coordinate`` at each grid point, in an array of ``shape``."""
        axes = [(self.dims or ()).index(dim) for dim in coordinate.dims]
        values = np.reshape(coordinate.values, [self.shape[axis] for axis in axes])
        other_axes = [axis for axis in range(len(self.shape)) if axis not in axes]
        values = np.expand_dims(np.transpose(values, np.argsort(axes).tolist()), tuple(other_axes))
        return np.broadcast_to(values, self.shape)

    def align_array(
        self,
        values: Array,
        dims: tuple[str, ...] | None,
        labels: tuple[Labels | None, ...],
        option: str,
    ) -> Array:
        """Reorder ``values`` by the ``labels`` of its ``dims``, and broadcast it if possible."""
        for axis, (dim, own_labels) in enumerate(zip(dims or (), labels, strict=False)):
            coordinate = self.get_coordinate(dim)
            if own_labels and coordinate and coordinate.dims == (dim,):
                indices = find_label_indices(
                    coordinate.values, own_labels, option, is_longitude=coordinate.is_longitude
                )
                values = values.take(indices, axis)
        if dims and self.dims and {*dims} <= {*self.dims}:
            order = np.argsort([self.dims.index(dim) for dim in dims])
            broadcast_axes = [axis for axis, dim in enumerate(self.dims) if dim not in dims]
            values = np.expand_dims(np.transpose(values, order.tolist()), tuple(broadcast_axes))
        try:
            return np.broadcast_to(values, self.shape)
        except ValueError:
            return values

    def get_latitudes(self) -> FloatArray:
        """The latitude of each grid point in degrees, in an array of ``shape``."""
        candidates = [coord for coord in self.coords if coord.units.lower() in _LATITUDE_UNITS]
        candidates += [coord for coord in self.coords if coord.name.lower() in _LATITUDE_NAMES]
        if not candidates:
            raise StreamPCAError(
                'feature_weights="coslat" needs a latitude coordinate along the feature '
                "dimensions, but the data has none. Pass an array as feature_weights instead."
            )
        latitude = candidates[0]
        degrees = self.broadcast_coordinate(latitude)
        if degrees.dtype.kind in "iuf" and latitude.units.lower().startswith("rad"):
            degrees = np.rad2deg(degrees)
        if degrees.dtype.kind not in "iuf" or (np.abs(degrees) > 90.001).any():
            raise StreamPCAError(
                f'feature_weights="coslat" needs latitudes from -90 to 90, but the coordinate '
                f"{latitude.name!r} has other values. Pass an array as feature_weights instead."
            )
        return degrees.astype(np.float64)


def _match_values(
    expected: Coordinate, actual: Coordinate, actual_label: str, expected_label: str
) -> IndexArray:
    """The index in ``actual`` of each value of the 1-D coordinate ``expected``."""
    expected_values, actual_values = np.array(expected.values), np.array(actual.values)
    order = np.empty(len(expected_values), np.intp)
    is_longitude = expected.is_longitude and actual_values.dtype.kind != "U"
    expected_order, actual_order = (
        np.lexsort([values, wrap_longitudes(values) if is_longitude else values])
        for values in (expected_values, actual_values)
    )
    order[expected_order] = actual_order
    _check_values_match(
        expected, expected_values, actual_values[order], actual_label, expected_label
    )
    return order


def _check_values_match(
    coordinate: Coordinate, expected: Array, actual: Array, actual_label: str, expected_label: str
) -> None:
    kinds = expected.dtype.kind + actual.dtype.kind
    if ("f" in kinds or coordinate.is_longitude) and "U" not in kinds:
        # One file may store in float32 what another stores in float64.
        tolerance = 1e-6 * np.nanmax(np.abs(expected), initial=0)
        shifted = actual
        if coordinate.is_longitude:
            turns = np.round((actual.astype(np.float64) - expected) / 360)
            shifted = actual - 360 * np.nan_to_num(turns)
            tolerance = 360e-6 if turns.any() else tolerance
        if len(coordinate.dims) == 1:
            spacings = np.diff(np.unique(expected[~np.isnan(expected)]))
            if len(spacings):
                tolerance = max(min(tolerance, spacings.min() / 20), tolerance * 1e-6)
        matches = np.isclose(expected, shifted, rtol=0, atol=tolerance, equal_nan=True)
    else:
        matches = expected.astype(str) == actual.astype(str)
    if not matches.all():
        index = int(matches.argmin())
        raise StreamPCAError(
            f"{actual_label} has different coordinates from {expected_label}: its "
            f"{coordinate.name} has {actual.flat[index]} instead of {expected.flat[index]}. "
            "Regrid it to the same coordinates."
        )
