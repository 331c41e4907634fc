"""Components and scores on the input's own dimensions and coordinates."""

import io
from dataclasses import replace
from typing import Any

import numpy as np

from streampca.api.result_types import Dataset
from streampca.api.transform import apply_projection, read_sample_coords
from streampca.decomposition.model import Decomposition
from streampca.decomposition.projection import Projection
from streampca.execution.planning.applicability import check_variable_applies
from streampca.execution.planning.opening import open_aligned_job
from streampca.execution.planning.selection import map_features
from streampca.filesystem.atomic import write_atomically
from streampca.filesystem.location import Location
from streampca.filesystem.markers import mark_netcdf
from streampca.options import Options, PathLike
from streampca.schema.features import Features
from streampca.schema.grid import Coordinate, Grid
from streampca.sources.capabilities import GraphBacked, implements
from streampca.sources.discovery import (
    count_dimensions,
    is_dask_array,
    is_in_memory,
    is_xarray,
)
from streampca.sources.formats import OpenRequest
from streampca.stats.moments import Moments
from streampca.stats.settings import create_settings
from streampca.writers.sample_coords import (
    get_component_dim,
    import_xarray,
)


def compute_scores(
    projection: Projection,
    state: Moments,
    data: Any,
    out: PathLike | None,
    dtype: Any,
    options: Options,
    *,
    overwrite: bool = False,
) -> Any:
    check_variable_applies(options, data)
    is_labeled = is_xarray(data[0] if isinstance(data, list | tuple) and data else data)
    if is_xarray(data):
        from streampca.sources.xarray import select_data_array

        request = OpenRequest(options.variable, state.settings.variable)
        data = select_data_array(data, f"the {type(data).__name__}", request)
        if options.sample_dims is None and _infer_sample_dims(state, data) == ():  # One sample.
            row = data.expand_dims("sample")
            scores = compute_scores(
                projection, state, row, out, dtype, options, overwrite=overwrite
            )
            return scores if out is not None else scores.isel(sample=0)
    data, options = _resolve_sample_dims(state, data, out, options)
    if out is None and is_labeled and options.keep is None:
        return _compute_labeled_scores(projection, state, data, dtype, options)
    return apply_projection(projection, state, data, out, dtype, options, overwrite)


def _resolve_sample_dims(
    state: Moments, data: Any, out: PathLike | None, options: Options
) -> tuple[Any, Options]:
    """Return the data and options with which `apply_projection` samples as the fit did."""
    if options.sample_dims is None and (dims := _infer_sample_dims(state, data)):
        options = replace(options, sample_dims=dims)
    if out is None and is_dask_array(data) and options.sample_dims is not None:
        from streampca.sources.dask.array import move_samples_first

        data = move_samples_first(data, create_settings(options).sample_dims, "the Dask array")
        options = replace(options, sample_dims=0)
    return data, options


def _infer_sample_dims(state: Moments, data: Any) -> tuple[str | int, ...] | None:
    """Return the sample dimensions of ``data`` that the fit implies, or None if it implies none."""
    fitted_dims, grid = state.settings.sample_dims, state.features.grid
    if is_xarray(data) and grid and grid.dims and {*grid.dims} <= {*data.dims}:
        other_dims = tuple(dim for dim in data.dims if dim not in grid.dims)
        dims_by_index = dict(enumerate(data.dims)) | dict(enumerate(data.dims, -data.ndim))
        named_dims = tuple(
            dims_by_index.get(dim, dim) if isinstance(dim, int) else dim
            for dim in fitted_dims or ()
        )
        return named_dims if {*named_dims} == {*other_dims} else other_dims
    if fitted_dims is None or not (is_in_memory(data) or is_dask_array(data)):
        return None
    if count_dimensions(data) != len(fitted_dims) + (len(grid.shape) if grid else 1):
        return (0,)
    return (
        fitted_dims
        if all(isinstance(dim, int) for dim in fitted_dims)
        else tuple(range(len(fitted_dims)))
    )


def _compute_labeled_scores(
    projection: Projection, state: Moments, data: Any, dtype: Any, options: Options
) -> Any:
    xr, job = import_xarray(), open_aligned_job(data, options, state)
    source = job.inputs[0].source
    if not is_xarray(data) or options.rows is not None:
        coords, sizes = read_sample_coords(job)
    else:
        # Its own coordinates keep their indexes, and stay lazy.
        assert source.info.sample_axes
        sizes = source.info.sample_axes.sizes
        other_dims = [dim for dim in data.dims if dim not in sizes]
        coords = data.coords.to_dataset().drop_dims(other_dims, errors="ignore")
    if is_xarray(data) and implements(source, GraphBacked):
        options = replace(options, sample_dims=0)
        if options.columns is None:
            data = _align_columns(source, state.features)
        else:
            info, preprocess = job.inputs[0].source.info, state.settings.preprocess
            mapped = map_features(info, options.columns, state.features, preprocess)
            data = _flatten_samples(source)
            options = replace(options, columns=mapped.positions or slice(None))
    scores = apply_projection(projection, state, data, None, dtype, options)
    dim = get_component_dim({*sizes, *coords.variables})
    coords = coords.assign_coords({dim: np.arange(projection.output_count)})
    scores = scores.reshape(*sizes.values(), projection.output_count)
    return xr.DataArray(scores, coords.coords, (*sizes, dim), "scores")


def _flatten_samples(source: Any) -> Any:
    return source.array.reshape(source.info.row_count, source.info.schema.column_count)


def _align_columns(source: Any, features: Features) -> Any:
    """Return a labeled source's Dask array, with its columns in the order of ``features``."""
    array, grid, order = source.array, features.grid, None
    if (
        grid
        and source.info.schema.grid
        and source.info.schema.column_count == features.source_column_count
    ):
        order = grid.find_permutation(source.info.schema.grid, source.info.label, "the model")
    elif source.info.schema.names and features.names:
        order = features.locate_columns(
            source.info.schema.column_count,
            source.info.schema.names,
            source.info.label,
            "the model",
        )
    if order is None and not (grid and grid.shape != array.shape[1:]):
        return array
    array = _flatten_samples(source)
    return array if order is None else array[:, order]


def create_model_dataset(model: Decomposition) -> Dataset:
    xr, features = import_xarray(), model.state.features
    grid = features.grid or Grid((features.source_column_count,))
    is_flat = len(grid.shape) == 1
    positions = np.array(features.positions or range(features.count))
    dims = grid.dims or (
        ("feature",) if is_flat else [f"dim_{axis + 1}" for axis in range(len(grid.shape))]
    )
    coords = {coordinate.name: _create_variable(coordinate, grid) for coordinate in grid.coords}
    if is_flat:
        coords = {
            name: (coord_dims, values[positions], attrs)
            for name, (coord_dims, values, attrs) in coords.items()
        }
        if dims[0] not in coords:
            coords[dims[0]] = dims, np.array(features.names or positions), {}

    def reshape_to_grid(values: Any) -> Any:
        """Fill the grid points that were not selected with NaN, like the masked ones."""
        if is_flat:
            return values.copy()
        padded = np.full((*values.shape[:-1], features.source_column_count), np.nan)
        padded[..., positions] = values
        return padded.reshape(*values.shape[:-1], *grid.shape)

    dim = get_component_dim({*dims, *coords})
    fields = {"mean": model.mean, "scale": model.scale, "feature_weights": model.feature_weights}
    variables = {
        "components": ((dim, *dims), reshape_to_grid(model.components)),
        "variances": (dim, model.variances.copy()),
        "variance_ratio": (dim, model.variance_ratio),
        **{
            name: (dims, reshape_to_grid(field))
            for name, field in fields.items()
            if field is not None
        },
    }
    attrs = {"count": model.count, "ddof": model.ddof, "total_variance": model.total_variance}
    coords = {name: coord for name, coord in coords.items() if name not in variables}
    dataset: Dataset = xr.Dataset(variables, {dim: np.arange(model.n_components), **coords}, attrs)
    return dataset


def _create_variable(coordinate: Coordinate, grid: Grid) -> tuple[Any, Any, dict[str, str]]:
    shape = [grid.shape[(grid.dims or ()).index(dim)] for dim in coordinate.dims]
    values, units = np.reshape(coordinate.values, shape), coordinate.units
    if units.startswith(("datetime64", "timedelta64")):
        values, units = values.astype(units), ""
    return coordinate.dims, values, {"units": units} if units else {}


def write_netcdf(model: Decomposition, location: Location) -> None:
    """Write `create_model_dataset` as NetCDF-4, atomically."""
    import_xarray("h5netcdf")
    contents = io.BytesIO()
    create_model_dataset(model).to_netcdf(contents, engine="h5netcdf")
    mark_netcdf(contents, "export")
    with write_atomically(location) as file:
        file.write(contents.getbuffer())
