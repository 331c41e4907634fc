"""The scatter solver, and the construction of a model from any solver's eigenpairs."""

import math
from typing import Any

import numpy as np

from streampca.array_types import FloatArray
from streampca.backends.base import Backend
from streampca.backends.selection import get_array_backend, select_backend
from streampca.batches.devices import copy_to_device
from streampca.decomposition.component_count import (
    select_count_by_evidence,
    select_count_by_fraction,
)
from streampca.decomposition.model import Decomposition
from streampca.decomposition.pca_options import PCAOptions
from streampca.decomposition.scaling import Scaling, compute_scaling
from streampca.errors import StreamPCAError
from streampca.stats.moments import Moments
from streampca.stats.scatter.state import add_outer_product


def solve_moments(
    moments: Moments, pca_options: PCAOptions, device: object = None
) -> Decomposition:
    count, scaling = (
        count_required_eigenpairs(moments, pca_options),
        compute_scaling(moments, pca_options),
    )
    used, factors = np.flatnonzero(~moments.masked), scaling.factors
    lower = moments.scatter_state.matrix
    # A device name is not resolved here, because only a cluster's workers may have that device.
    is_backend = device is not None and isinstance(device, Backend)
    backend = select_backend(device) if is_backend else get_array_backend(lower)
    with backend.transfer(lower) as matrix:
        if not pca_options.center:
            matrix = matrix + 0
            add_outer_product(matrix, moments.scatter_state.origin, moments.weight)
        if (factors := copy_to_device(factors, matrix)) is not None:
            matrix = matrix * factors
            matrix *= factors[:, np.newaxis]
        if len(used) < moments.n_features:
            index = copy_to_device(used, matrix)
            matrix = matrix[index[:, np.newaxis], index]
        squares, vectors = backend.solve_eigenproblem(
            matrix,
            count,
            max_rank=moments.count - pca_options.center,
            single=moments.settings.is_single_precision,
        )
    return create_decomposition(moments, pca_options, scaling, squares, vectors)


def count_required_eigenpairs(state: Moments, pca_options: PCAOptions) -> int:
    """Return the number of eigenpairs to find, or raise if the state cannot be solved."""
    state.get_divisor(pca_options.ddof)
    if not (feature_count := state.n_features - int(state.masked.sum())):
        raise StreamPCAError(
            f"No column is left: all {state.n_features:,} are masked because of missing values."
        )
    pca_options.check_feature_count(feature_count)
    return pca_options.count or min(max(state.count, math.ceil(state.weight)), feature_count)


def create_decomposition(
    state: Moments,
    pca_options: PCAOptions,
    scaling: Scaling,
    squares: FloatArray,
    vectors: FloatArray,
    **solver_details: Any,
) -> Decomposition:
    """The model for eigenpairs of the scaled scatter matrix of the columns that are not masked."""
    divisor, (count, feature_count) = state.get_divisor(pca_options.ddof), vectors.shape
    variances, total = squares / divisor, float(scaling.squares.sum()) / divisor
    count = pca_options.count or count
    if isinstance(pca_options.n_components, float):
        count = select_count_by_fraction(variances, total, pca_options.n_components)
    elif pca_options.n_components == "mle":
        count = select_count_by_evidence(variances, min(state.count, state.weight), feature_count)
    elif pca_options.n_components is None:
        # min(n, p), where n is the total weight, but at least the rank if weights are small.
        rank = int(np.count_nonzero(variances)) + pca_options.center
        count = min(count, max(math.ceil(state.weight), rank))
    # The sum of the dropped variances is more accurate than a subtraction from the total.
    has_all_variances = len(variances) >= min(state.count - pca_options.center, feature_count)
    dropped_variance = (
        variances[count:].sum() if has_all_variances else max(0.0, total - variances[:count].sum())
    )
    components = vectors
    if vectors.shape != (count, state.n_features):
        components = np.full((count, state.n_features), np.nan)
        components[:, ~state.masked] = vectors[:count]
    arrays = components, variances[:count], scaling.scale, scaling.weights
    return Decomposition(
        state,
        pca_options,
        *arrays,
        total,
        float(dropped_variance),
        next_variances=variances[count:],
        **solver_details,
    )
