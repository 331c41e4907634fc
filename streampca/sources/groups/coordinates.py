"""Loading CF coordinates, and attaching them to a source."""

import copy
import posixpath
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple, Protocol

import numpy as np

from streampca.array_types import Array
from streampca.batches.packing import Packing
from streampca.schema.grid import DEGREES_EAST, DEGREES_NORTH, Coordinate, Grid, is_spatial_axis
from streampca.schema.quantity import Quantity
from streampca.schema.samples import CoordinateArray, SampleAxes
from streampca.schema.times import TimeSteps
from streampca.sources.arrays.axes import Axes, SampleDims
from streampca.sources.base import Source
from streampca.sources.capabilities import replace_info
from streampca.sources.groups.base import Group, Node, decode_strings
from streampca.sources.groups.times import decode_times, get_calendar

_KEPT_ATTRIBUTES = ("units", "calendar", "long_name", "standard_name")
_ENSEMBLE_DIMS = ("member", "member_id", "number", "realization", "ensemble", "ens", "sample")
# A longer time coordinate is not compared, because it would not fit in a small memory budget.
_MAX_TIME_STEPS = 2**22
_DEFAULT_UNITS = {"latitude": DEGREES_NORTH, "longitude": DEGREES_EAST}


class TimeCoordinate(NamedTuple):
    """``dims`` is empty for a scalar."""

    dims: tuple[str, ...]
    calendar: str


class Coordinates(Protocol):
    """The coordinates of one variable."""

    def load(self, sizes: dict[str, int]) -> dict[str, CoordinateArray]:
        """Those whose dimensions are all in ``sizes``. A scalar that it names has length 1."""

    def list_times(self) -> dict[str, TimeCoordinate]:
        """Those that hold dates, without loading them."""

    def get_attrs(self, dim: str) -> Mapping[str, Any]:
        """The attributes of the coordinate named ``dim``. Empty if there is none."""


class StoredCoordinates:
    """The `Coordinates` of the array at ``path``."""

    def __init__(self, group: Group, path: str, node: Node) -> None:
        self._group, self._path, self._dims = group, path, node.dims or ()
        self._names = str(node.attrs.get("coordinates", "")).split()

    def _iterate_nodes(self, dims: Iterable[str]) -> Iterator[tuple[str, str, Node]]:
        for name in dict.fromkeys([*dims, *self._names]):
            path, node = _resolve_name(self._group, self._path, name)
            if node is not None and node.shape is not None:
                yield posixpath.basename(name), path, node

    def get_attrs(self, dim: str) -> Mapping[str, Any]:
        _, node = _resolve_name(self._group, self._path, dim)
        return node.attrs if node else {}

    def _is_scalar(self, node: Node) -> bool:
        return node.shape == () or (node.shape == (1,) and not {*(node.dims or ())} & {*self._dims})

    def list_times(self) -> dict[str, TimeCoordinate]:
        # Many files have a scalar time that the coordinates attribute does not list.
        return {
            name: TimeCoordinate(() if self._is_scalar(node) else node.dims or (name,), calendar)
            for name, _, node in self._iterate_nodes([*self._dims, "time"])
            if (calendar := get_calendar(node.attrs))
            and (self._is_scalar(node) or {*(node.dims or (name,))} <= {*self._dims})
        }

    def load(self, sizes: dict[str, int]) -> dict[str, CoordinateArray]:
        coordinates = {}
        for name, path, node in self._iterate_nodes(sizes):
            dims, shape = node.dims or (), node.shape or ()
            if name not in self._dims and name in sizes and self._is_scalar(node):
                dims, shape = (name,), (1,)
            # NetCDF-3 has no string type, and stores the characters along an extra dimension.
            is_char_array = node.dtype == "S1" and len(dims) > 1
            dims = dims[:-1] if is_char_array else dims
            if dims and all(sizes.get(dim) == size for dim, size in zip(dims, shape, strict=False)):
                values = np.ascontiguousarray(self._group.load_array(path))
                if is_char_array and values.dtype == "S1":
                    values = values.view(f"S{values.shape[-1]}")[..., 0]
                attrs = {key: node.attrs[key] for key in _KEPT_ATTRIBUTES if key in node.attrs}
                coordinates[name] = CoordinateArray(dims, _decode_coordinate(values, node), attrs)
        return coordinates


def _resolve_name(group: Group, path: str, name: str) -> tuple[str, Node | None]:
    """Look ``name`` up in the group of the array at ``path``, and then in its ancestors."""
    while path:
        path = posixpath.dirname(path)
        if node := group.get_node(candidate := posixpath.join(path, name).strip("/")):
            return candidate, node
    return "", None


def _decode_coordinate(values: Array, node: Node) -> Array:
    if values.dtype.kind in "OST":
        values = np.array(decode_strings(values)).reshape(values.shape)
    values = values.astype(values.dtype.newbyteorder("="))
    if values.dtype.kind in "iuf" and (
        packing := Packing.from_attributes(node.attrs, values.dtype)
    ):
        return packing.unpack(values)
    return values


def find_scalar_time(
    coordinates: Coordinates, dims: tuple[str, ...] | None, sample_dims: SampleDims
) -> str | None:
    """The name of the scalar time that makes the whole variable one sample, if there is one."""
    if not dims or len({*dims}) < len(dims):
        return None
    times = coordinates.list_times()
    names = [name for name, time in times.items() if not time.dims and name not in dims]
    if sample_dims is not None:
        return next((name for name in names if sample_dims == (name,)), None)
    has_time_axis = len(names) < len(times) or "time" in map(str.lower, dims)
    if has_time_axis or dims[0].lower() in _ENSEMBLE_DIMS:
        return None
    # A forecast has a reference time too, which its lead times share.
    return min(names, key=lambda name: (name != "valid_time", name != "time"), default=None)


def attach_metadata(
    source: Source,
    axes: Axes,
    variable: str | None,
    attrs: Mapping[str, Any],
    coordinates: Coordinates,
) -> Source:
    """``source`` with its quantity, sample axes and grid, and the text along one axis as names.

    The coordinates of the samples can be large, and are loaded only on request.
    """
    units = attrs.get("units")
    quantity = Quantity(variable or None, units.strip() or None if isinstance(units, str) else None)
    schema = source.info.schema
    if (dims := axes.dims) is None:
        return replace_info(source, schema=copy.replace(schema, quantity=quantity))
    sample_sizes = {dims[axis]: axes.shape[axis] for axis in axes.samples}
    feature_sizes = {dims[axis]: axes.shape[axis] for axis in axes.features}
    if feature_dims := tuple(feature_sizes):
        arrays = coordinates.load(feature_sizes)
        coords = tuple(_to_coordinate(name, array) for name, array in arrays.items())
        names = _get_feature_names(arrays.get(feature_dims[0])) if len(feature_dims) == 1 else None
        schema = copy.replace(
            schema, grid=Grid(axes.feature_shape, feature_dims, coords), names=names
        )
    times, load_times = coordinates.list_times(), None
    load = partial(coordinates.load, sample_sizes)
    names_by_dim = {time.dims: name for name, time in times.items()}
    # Along another dimension, such as stations or observations, samples may share a time.
    time_names = {
        dim: dim if dim in times else names_by_dim[dim,]
        for dim in (*sample_sizes, *feature_sizes)
        if dim in times or (dim.lower() in ("t", "time") and (dim,) in names_by_dim)
    }
    feature_time_dim = None
    if name := next(filter(None, map(time_names.get, sample_sizes)), None):
        quantity = copy.replace(quantity, calendar=times[name].calendar)
        if len(sample_sizes) == 1 and axes.row_count <= _MAX_TIME_STEPS:
            load_times = _TimeLoader(load, name)
    elif len(time_names) == 1 and axes.has_samples_first:
        is_spatial = is_spatial_axis(dims[0], coordinates.get_attrs(dims[0]), dims)
        feature_time_dim = next(iter(time_names)) if is_spatial else None
    sample_axes = SampleAxes(sample_sizes, load, load_times, feature_time_dim)
    schema = copy.replace(schema, quantity=quantity)
    return replace_info(source, schema=schema, sample_axes=sample_axes)


@dataclass
class _TimeLoader:
    """Loads the time steps once. Unlike a closure, it can be pickled."""

    load: Callable[[], dict[str, CoordinateArray]]
    name: str

    @cached_property
    def _times(self) -> TimeSteps | None:
        coordinate = self.load().get(self.name)
        return decode_times(coordinate) if coordinate else None

    def __call__(self) -> TimeSteps | None:
        return self._times


def _get_feature_names(index: CoordinateArray | None) -> tuple[str, ...] | None:
    if index is None or index.values.dtype.kind not in "OUT":
        return None
    names = decode_strings(index.values)
    return tuple(names) if len({*names}) == len(names) else None


def _to_coordinate(name: str, array: CoordinateArray) -> Coordinate:
    dims, values, attrs = array
    default_units = _DEFAULT_UNITS.get(str(attrs.get("standard_name")), "")
    units = str(attrs.get("units", default_units))
    if values.dtype.kind in "Mm":
        # The dtype is saved as the units, so that the dates can be restored.
        units, values = values.dtype.name, values.astype(np.int64)
    if values.dtype.kind in "biuf":
        return Coordinate(name, dims, _intern_numbers(values.tobytes(), values.dtype.str), units)
    return Coordinate(name, dims, tuple(decode_strings(values)), units)


@lru_cache(maxsize=8)
def _intern_numbers(data: bytes, dtype: str) -> tuple[Any, ...]:
    """Cached, so that thousands of files on one grid share one copy of its coordinates."""
    return tuple(np.frombuffer(data, dtype).tolist())
