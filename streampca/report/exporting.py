"""Export of a state's vectors and matrices to CSV, Parquet, NumPy and NetCDF files."""

import io
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from streampca.api.functions import load
from streampca.api.labeled import write_netcdf
from streampca.api.model import PCAModel
from streampca.array_types import FloatArray
from streampca.decomposition.serialization import Savable, get_model, get_moments, get_state
from streampca.errors import StreamPCAError
from streampca.filesystem.atomic import write_atomically
from streampca.filesystem.location import Location
from streampca.filesystem.markers import mark_archive
from streampca.options import PathLike
from streampca.sources.output_guard import check_not_input, check_output
from streampca.stats.accumulator import Accumulator
from streampca.stats.moments import Moments
from streampca.stats.shrinkage import Shrinkage
from streampca.writers.matrices import Matrix, write_csv, write_parquet

_SQUARE_MATRICES = ("covariance", "correlation", "scatter", "precision")
_NETCDF_VARIABLES = ("mean", "components", "variances")
_TABLE_WRITERS = {".csv": write_csv, ".parquet": write_parquet}


def load_if_path[Value: Savable](
    value: Value | PathLike, output: Location, storage_options: Mapping[str, Any] | None
) -> Value | Moments | Accumulator | PCAModel:
    """Load ``value`` if it is a path, after checking that ``output`` would not replace it."""
    if not isinstance(value, str | os.PathLike):
        return value
    check_not_input(output, [Location.parse(value, storage_options).canonical_name])
    loaded: Moments | Accumulator | PCAModel = load(value, storage_options=storage_options)
    return loaded


def export(
    value: Savable | PathLike,
    what: str,
    path: PathLike,
    *,
    ddof: float | None = None,
    shrinkage: Shrinkage = None,
    overwrite: bool = False,
    storage_options: Mapping[str, Any] | None = None,
) -> None:
    """Write the mean, a matrix or the components to a file, atomically.

    Parameters
    ----------
    value : Moments, Accumulator, PCAModel or path
        The state to export, or the path of its state file.
    what : str
        ``"mean"``, ``"covariance"``, ``"correlation"``, ``"scatter"`` or ``"precision"``; or, for a
        model, ``"components"``, ``"variances"`` or ``"projection"``. docs/report.md has the shapes.
    path : path or URL
        The output file, whose suffix selects the format: .csv, .parquet or .npy. A projection can
        also be .npz. A .nc file receives a model's mean, components and variances together.
    ddof : float, optional
        For the covariance and the precision. The default is the model's ``ddof``, or 0 for moments.
    shrinkage : float or "oas", optional
        For the covariance and the precision, as in `Moments.covariance`.
    overwrite : bool, default False
        Replace a Parquet, NetCDF or .npz file even if it is not an earlier export. The fitted data
        is never replaced.
    storage_options : mapping, optional
        Passed to fsspec.

    Raises
    ------
    StreamPCAError
        If ``what`` is unknown or not available from ``value``, the suffix is not supported for it,
        ``ddof`` or ``shrinkage`` does not apply to it, ``path`` would destroy data or cannot be
        written, or the format's extra is not installed.

    Examples
    --------
    >>> import fsspec, streampca as sp
    >>> sp.export(sp.accumulate([[1, 10], [3, 30]]), "mean", "memory://mean.csv")
    >>> fsspec.filesystem("memory").read_text("mean.csv").split()
    ['feature,mean', '0,2.0', '1,20.0']
    """
    location = Location.parse(path, storage_options)
    if what not in (choices := (*_NETCDF_VARIABLES, *_SQUARE_MATRICES, "projection")):
        raise StreamPCAError(f"Cannot export what={what!r}. Choose one of {', '.join(choices)}.")
    suffixes = (
        [*_TABLE_WRITERS, ".npy"]
        + [".npz"] * (what == "projection")
        + [".nc"] * (what in _NETCDF_VARIABLES)
    )
    if location.suffix not in suffixes:
        raise StreamPCAError(
            f"The {what} cannot be written to path={location.label!r}. "
            f"Use one of the suffixes {', '.join(suffixes)}."
        )
    if what not in ("covariance", "precision") and (ddof, shrinkage) != (None, None):
        raise StreamPCAError(
            f"ddof and shrinkage apply to covariance and precision, not what={what!r}."
        )
    value = load_if_path(value, location, storage_options)
    inputs = get_state(value).manifest.list_locations()
    check_output(location, inputs, "export", overwrite=overwrite)
    if location.suffix == ".nc":
        write_netcdf(get_model(value), location)
        return
    if ddof is None:
        ddof = value.ddof if isinstance(value, PCAModel) else 0
    matrix, array = _create_matrix(value, what, ddof, shrinkage)
    with write_atomically(location) as file:
        if location.suffix == ".npy":
            np.save(file, np.ascontiguousarray(array))
        elif location.suffix == ".npz":
            contents = io.BytesIO()
            np.savez(contents, centre=array[:, 0], matrix=array[:, 1:], features=matrix.rows)
            mark_archive(contents, "export")
            file.write(contents.getbuffer())
        else:
            _TABLE_WRITERS[location.suffix](matrix, file)


def _create_matrix(
    value: Savable, what: str, ddof: float, shrinkage: Shrinkage
) -> tuple[Matrix, FloatArray]:
    """Return the labeled table for .csv and .parquet, and the array for .npy and .npz."""
    state = get_state(value)
    state.get_divisor()
    names = [state.features.get_label(index) for index in range(state.n_features)]
    if what == "mean":
        return Matrix("feature", names, ["mean"], state.mean[:, np.newaxis]), state.mean
    if what in _SQUARE_MATRICES:
        moments = get_moments(value)
        if what in ("covariance", "precision"):
            square = getattr(moments, what)(ddof, shrinkage=shrinkage)
        else:
            square = moments.scatter if what == "scatter" else moments.correlation()
        return Matrix("feature", names, names, square), square
    model = get_model(value)
    component_names = [f"PC{index + 1}" for index in range(model.n_components)]
    if what == "components":
        return Matrix("feature", names, component_names, model.components.T), model.components
    if what == "variances":
        ratios = model.variance_ratio
        values = np.c_[model.variances, np.sqrt(model.variances), ratios, ratios.cumsum()]
        columns = ["variance", "std", "variance_ratio", "cumulative"]
        return Matrix("component", component_names, columns, values), model.variances
    center_and_matrix = np.c_[model.projection.centering.origin, model.projection.matrix]
    return Matrix(
        "feature", names, ["centre", *component_names], center_and_matrix
    ), center_and_matrix
