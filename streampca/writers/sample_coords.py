"""The dimensions and coordinates of a job's rows, as xarray holds them."""

from collections.abc import Collection, Sequence
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np

from streampca.errors import StreamPCAError, create_missing_extra_error
from streampca.schema.row_set import RowSet
from streampca.sources.base import SourceInfo


class SampleCoords(NamedTuple):
    """``coords`` is a Dataset without data variables. Rows are in C order over ``sizes``."""

    coords: Any
    sizes: dict[str, int]


def import_xarray(*other_modules: str) -> Any:
    try:
        for name in other_modules:
            import_module(name)
        return import_module("xarray")
    except ModuleNotFoundError:
        raise create_missing_extra_error("Labelled and NetCDF output", "netcdf") from None


def get_component_dim(used_names: Collection[Any]) -> str:
    return "mode" if "component" in used_names else "component"


def create_unlabeled_coords(row_count: int) -> SampleCoords:
    return SampleCoords(import_xarray().Dataset(), {"sample": row_count})


def concat_sample_coords(inputs: Sequence[tuple[SourceInfo, RowSet]], label: str) -> SampleCoords:
    """Concatenate the inputs' coordinates along the first dimension, if the others match."""
    if not all(info.sample_axes for info, _ in inputs):
        return create_unlabeled_coords(sum(rows.count for _, rows in inputs))
    parts = [_read_input_coords(*item) for item in [i for i in inputs if i[1]] or inputs[:1]]
    if len(parts) == 1:
        return parts[0]
    units = {
        (name, coord.attrs.get("units"))
        for part in parts
        for name, coord in part.coords.coords.items()
    }
    if len(units) > len(dict(units)):
        parts = [part._replace(coords=_decode_times(part.coords, label)) for part in parts]
    dim = next(iter(parts[0].sizes))
    trailing_axes = [
        (part.coords.drop_dims(dim, errors="ignore"), [*part.sizes.items()]) for part in parts
    ]
    if not all(
        sizes[0][0] == dim
        and sizes[1:] == trailing_axes[0][1][1:]
        and trailing_coords.equals(trailing_axes[0][0])
        for trailing_coords, sizes in trailing_axes
    ):
        parts, dim = [_select_rows(part, None, "sample") for part in parts], "sample"
    xr, first = import_xarray(), parts[0]
    coords = {
        name: xr.Variable.concat([part.coords[name].variable for part in parts], dim)
        if dim in coord.dims
        else coord
        for name, coord in first.coords.variables.items()
        if all(name in part.coords for part in parts)
    }
    sizes = first.sizes | {dim: sum(part.sizes[dim] for part in parts)}
    return SampleCoords(xr.Dataset(coords=coords), sizes)


def _read_input_coords(info: SourceInfo, rows: RowSet) -> SampleCoords:
    assert info.sample_axes
    sizes, read_coords = info.sample_axes.sizes, info.sample_axes.coords
    # The levels of a MultiIndex are separate coordinates, and its tuples cannot be saved.
    coords = {
        name: tuple(labels)
        for name, labels in read_coords().items()
        if not (labels.values.size and isinstance(labels.values.flat[0], tuple))
    }
    full_coords = SampleCoords(import_xarray().Dataset(coords=coords), sizes)
    if rows.count == info.row_count:
        return full_coords
    return _select_rows(
        full_coords, rows.to_indices(), next(iter(sizes)) if len(sizes) == 1 else "sample"
    )


def _select_rows(full_coords: SampleCoords, rows: Any, dim: str) -> SampleCoords:
    """Select ``rows`` (None: all), flattened into the single dimension ``dim``."""
    xr, shape = import_xarray(), tuple(full_coords.sizes.values())
    rows = np.arange(np.prod(shape)) if rows is None else rows
    indices_by_dim = dict(zip(full_coords.sizes, np.unravel_index(rows, shape), strict=True))
    coords = {
        name: (
            dim,
            coord.to_numpy()[tuple(indices_by_dim[coord_dim] for coord_dim in coord.dims)],
            coord.attrs,
        )
        for name, coord in full_coords.coords.variables.items()
    }
    return SampleCoords(xr.Dataset(coords=coords), {dim: len(rows)})


def _decode_times(coords: Any, label: str) -> Any:
    """Decode CF times, because the files of a series often have different reference dates."""
    try:
        return import_xarray().decode_cf(coords, decode_timedelta=True).load()
    except (ValueError, OverflowError, ImportError) as error:
        raise StreamPCAError(
            f"The times of {label} are in different units, which cannot be decoded. An unusual "
            f"calendar needs the cftime package. {error}"
        ) from None
