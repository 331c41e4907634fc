"""The public function that merges states."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from streampca.api.functions import StorageOptions, load
from streampca.api.model import PCAModel
from streampca.api.solving import resolve_pca_options
from streampca.decomposition.pca_options import PCAOptions
from streampca.decomposition.serialization import Savable, get_moments, get_pca_options
from streampca.decomposition.solvers.scatter import solve_moments
from streampca.filesystem.location import Location
from streampca.options import DECLARATIONS, PathLike
from streampca.stats.merging import merge_moments
from streampca.stats.moments import Moments


def merge(
    states: Iterable[Savable | PathLike],
    *,
    allow_gaps: bool = False,
    allow_duplicate_times: bool = False,
    storage_options: StorageOptions = None,
) -> Moments | PCAModel:
    """Merge the states of disjoint sets of rows.

    Parameters
    ----------
    states : iterable of Moments, Accumulator, PCAModel or path
        The states, or the files that contain them. Files are loaded one at a time.
    allow_gaps : bool, default False
        Merge even if parts or rows of a source are in none of the states.
    allow_duplicate_times : bool, default False
        Merge even if the states repeat time steps, as ensemble members do.
    storage_options : mapping, optional
        Passed to fsspec for every URL.

    Returns
    -------
    Moments or PCAModel
        A model if all the states are models, or if parts were fitted with solving options.
        Otherwise moments, which keep the solving options of any model for `pca`.

    Raises
    ------
    StreamPCAError
        If there are no states, a file cannot be read, or a state has no scatter matrix; or if the
        states overlap, omit rows, have different features, settings or solving options, or depend
        on row order. To merge models with different solving options, pass their ``moments``.

    Examples
    --------
    >>> import streampca as sp
    >>> sp.merge([sp.accumulate([[1.0], [2.0]]), sp.accumulate([[6.0]])]).mean
    array([3.])
    """
    return merge_states(states, {}, allow_gaps, allow_duplicate_times, storage_options)


def merge_states(
    states: Iterable[Savable | PathLike],
    overrides: Mapping[str, Any],
    allow_gaps: bool,
    allow_duplicate_times: bool,
    storage_options: StorageOptions,
) -> Moments | PCAModel:
    """As `merge`. With ``overrides`` for the saved solving options, the result is a model."""
    PCAOptions(**overrides)  # Validates the values before any file is read.
    allow_duplicate_times = DECLARATIONS["allow_duplicate_times"].validate(allow_duplicate_times)
    distinct_options: set[PCAOptions | None] = set()
    needs_model = bool(overrides)

    def load_states() -> Iterator[tuple[str, Moments]]:
        nonlocal needs_model
        for index, state in enumerate(states):
            label = f"state {index}"
            if not isinstance(state, Savable):
                label = Location.parse(state, storage_options).label
                state = load(state, storage_options=storage_options)
            moments = get_moments(state, label)
            distinct_options.add(get_pca_options(state))
            needs_model |= moments.pca_options is not None
            if allow_duplicate_times:
                settings = replace(moments.settings, allow_duplicate_times=True)
                moments = replace(moments, settings=settings)
            yield label, replace(moments, pca_options=None)

    moments = merge_moments(load_states(), allow_gaps)
    saved = [each for each in distinct_options if each is not None]
    if not (saved or overrides):
        return moments
    pca_options = resolve_pca_options(saved, overrides)
    if None in distinct_options and not needs_model:
        return replace(moments, pca_options=pca_options)
    return PCAModel.from_decomposition(solve_moments(moments, pca_options))
