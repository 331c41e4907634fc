"""The public functions that fit, save and load a state."""

from collections.abc import Mapping
from typing import Any, Unpack

from streampca.api.docstrings import document_options
from streampca.api.fitting import fit_source, prepare_job
from streampca.api.model import PCAModel
from streampca.api.solving import solve_state
from streampca.decomposition.model import Decomposition
from streampca.decomposition.pca_options import PCAOptions
from streampca.decomposition.serialization import (
    Savable,
    from_state_file,
    to_state_file,
)
from streampca.errors import StreamPCAError
from streampca.execution.planning.applicability import check_variable_applies
from streampca.execution.planning.opening import open_job
from streampca.execution.tasks.accumulate import accumulate_statistic
from streampca.execution.tasks.in_memory import accumulate_small_array
from streampca.execution.tasks.moments import accumulate_job
from streampca.filesystem.location import Location
from streampca.options import FitKeywords, PathLike, parse_options
from streampca.persistence.state_file import read_state, write_state
from streampca.sources.discovery import is_path
from streampca.sources.output_guard import check_output
from streampca.stats.accumulator import Accumulator
from streampca.stats.moments import Moments
from streampca.stats.settings import create_settings
from streampca.stats.statistic import Statistic

StorageOptions = Mapping[str, Any] | None


@document_options
def accumulate(source: Any, **options: Unpack[FitKeywords]) -> Moments:
    """Compute the count, mean and scatter matrix of a source's rows, in one pass.

    Parameters
    ----------
    source : path, URL, array, data frame, list or iterable
        Shape (n, p), or (n, ...) with the other axes flattened. The path, URL, glob or directory
        of Zarr stores, or of .npy, Parquet, Arrow, CSV, HDF5, NetCDF or AnnData files; an array,
        sparse matrix or data frame; a list of these; or an iterable of batches.
    **options
        See Other Parameters, and docs/reference.md for details. None selects the default.

    Returns
    -------
    Moments
        The state of the selected rows and columns.

    Other Parameters
    ----------------
    {ReadingOptions}
    {RunningOptions}

    Raises
    ------
    StreamPCAError
        If an option is invalid, the source cannot be read or has an invalid value, or the pass
        does not fit in ``memory``.
    TypeError
        If an option is unknown.

    Examples
    --------
    >>> import streampca as sp
    >>> sp.accumulate([[1, 10], [3, 30]], weights=[3, 1]).mean
    array([ 1.5, 15. ])
    """
    parsed_options = parse_options(options)
    check_variable_applies(parsed_options, source)
    settings = create_settings(parsed_options)
    moments = accumulate_small_array(source, parsed_options, settings)
    return moments or accumulate_job(open_job(source, parsed_options, settings), parsed_options)


def compute_statistic[State](
    source: Any, statistic: Statistic[State], **options: Unpack[FitKeywords]
) -> State:
    """Compute any `Statistic` over a source's rows, in one pass.

    Parameters
    ----------
    source : path, URL, array, data frame, list or iterable
        Shape (n, p), as for `accumulate`.
    statistic : Statistic
        Defines how a state is created, updated, merged and serialized. CONTRIBUTING.md shows how
        to implement one.
    **options
        As for `accumulate`, except ``missing``, ``precision`` and ``device``.

    Returns
    -------
    State
        The statistic's state after all the selected rows.

    Raises
    ------
    StreamPCAError, TypeError
        As for `accumulate`.

    Examples
    --------
    >>> from streampca.stats.scatter.statistic import ScatterStatistic
    >>> from streampca.stats.settings import Settings
    >>> compute_statistic([[1, 10], [3, 30]], ScatterStatistic(Settings())).count
    2
    """
    job, parsed_options = prepare_job(source, options)
    for name in sorted(parsed_options.get_given().keys() & {"missing", "precision", "device"}):
        raise StreamPCAError(f"{name} does not apply to a statistic. Make it a field instead.")
    return accumulate_statistic(job, statistic, parsed_options)


def to_public_state(value: Savable) -> Moments | Accumulator | PCAModel:
    return PCAModel.from_decomposition(value) if isinstance(value, Decomposition) else value


@document_options
def pca(
    source: Any,
    n_components: int | float | str | None = None,
    *,
    standardize: bool | None = None,
    whiten: bool | None = None,
    center: bool | None = None,
    ddof: float | None = None,
    feature_weights: Any = None,
    solver: str = "auto",
    **options: Unpack[FitKeywords],
) -> PCAModel:
    """Compute the exact principal components of a source, or of moments without reading data.

    Parameters
    ----------
    source : source, Moments, Accumulator, PCAModel or path of a state file
        Data of shape (n, p), as for `accumulate`, or a state to solve. A model's solving options
        replace the defaults below; pass its ``moments`` to start from the defaults.
    {SolvingOptions}
    {solver}
    **options
        As for `accumulate`. A state accepts only ``columns``, ``exclude``, ``workers``, ``memory``,
        ``device``, ``storage_options`` and ``progress``.

    Returns
    -------
    PCAModel
        Its ``components`` have shape (k, p). Pass ``ddof=1`` to match R and scikit-learn.

    Raises
    ------
    StreamPCAError
        If ``n_components`` is more than the data allows, ``solver`` or an option does not apply to
        the source, or solving does not fit in ``memory``; or as for `accumulate`.
    TypeError
        If an option is unknown.

    Examples
    --------
    >>> import streampca as sp
    >>> sp.pca([[0, 0], [3, 4], [6, 8]], 0.95, ddof=1).variances.round(9)
    array([25.])
    """
    solving_options = {
        "n_components": n_components,
        "standardize": standardize,
        "whiten": whiten,
        "center": center,
        "ddof": ddof,
        "feature_weights": feature_weights,
    }
    given: dict[str, Any] = {
        name: value for name, value in solving_options.items() if value is not None
    }
    pca_options, parsed_options = PCAOptions(**given), parse_options(options)
    if is_state_path(source):
        source = load(source, storage_options=options.get("storage_options"))
    if isinstance(source, Savable):
        return solve_state(source, given, parsed_options, solver)
    return fit_source(source, parsed_options, create_settings(parsed_options), pca_options, solver)


def is_state_path(source: object) -> bool:
    return is_path(source) and str(source).lower().endswith(".npz")


def save(
    value: Savable,
    path: PathLike,
    *,
    overwrite: bool = False,
    storage_options: StorageOptions = None,
) -> None:
    """Write a state to one .npz file, atomically.

    Parameters
    ----------
    value : Moments, Accumulator or PCAModel
        The state to save.
    path : str or path-like
        A path or URL. An existing state file is replaced.
    overwrite : bool, default False
        Also replace a file that is not a saved state. The fitted data is never replaced.
    storage_options : mapping, optional
        Passed to fsspec if ``path`` is a URL.

    Raises
    ------
    StreamPCAError
        If ``path`` would destroy data or cannot be written. An existing file is then unchanged.
    TypeError
        If ``value`` has another type.

    Examples
    --------
    >>> import streampca as sp
    >>> sp.save(sp.accumulate([[1.0], [3.0]]), "memory://moments.npz")
    >>> sp.load("memory://moments.npz").mean
    array([2.])
    """
    state, location = to_state_file(value), Location.parse(path, storage_options)
    inputs = state.moments.manifest.list_locations()
    check_output(location, inputs, "state", overwrite=overwrite)
    write_state(state, location)


def load(
    path: PathLike, *, storage_options: StorageOptions = None
) -> Moments | Accumulator | PCAModel:
    """Read a state file. The format has no pickled objects, so loading never executes code.

    Parameters
    ----------
    path : str or path-like
        The path or URL of a file that `save` or `update` wrote.
    storage_options : mapping, optional
        Passed to fsspec if ``path`` is a URL.

    Returns
    -------
    Moments, Accumulator or PCAModel
        An object of the type that was saved.

    Raises
    ------
    StreamPCAError
        If the file does not exist, is corrupt, is not a state file, or has a newer format.

    Examples
    --------
    >>> import streampca as sp
    >>> sp.save(sp.pca([[0, 0], [3, 4], [6, 8]], 1), "memory://model.npz")
    >>> sp.load("memory://model.npz").components.round(6)
    array([[0.6, 0.8]])
    """
    location = Location.parse(path, storage_options)
    return to_public_state(from_state_file(read_state(location), location.label))
