"""Drift between two models: subspace angles, and changes in variance and mean."""

from dataclasses import dataclass

import numpy as np

from streampca.array_types import FloatArray, IndexArray
from streampca.decomposition.model import Decomposition
from streampca.errors import StreamPCAError
from streampca.options import validate_count
from streampca.schema.features import Features


@dataclass(frozen=True, eq=False, repr=False)
class Comparison:
    """The drift from a first model to a second, returned by `PCAModel.compare`.

    Angles are in radians, and features are in the order of the first model.

    Attributes
    ----------
    angles : ndarray, shape (k,)
        The principal angles between the two component subspaces, in descending order.
    component_angles : ndarray, shape (k,)
        The angle between component i of each model, ignoring signs.
    variance_change : ndarray, shape (k,)
        The second model's variances divided by the first's.
    mean_shift : ndarray, shape (p,)
        The second mean minus the first. NaN for a column that is masked in either model.
    mean_shift_sigmas : ndarray, shape (p,)
        ``mean_shift`` in standard deviations of the first model. Infinite for a constant column
        whose value changed.
    mean_distance : float
        The Euclidean norm of ``mean_shift``, ignoring NaN.

    Examples
    --------
    >>> import streampca as sp
    >>> sp.pca([[0, 0], [2, 0]], 1).compare(sp.pca([[0, 0], [2, 2]], 1))
    Comparison(largest_angle=45°, mean_distance=1)
    """

    angles: FloatArray
    component_angles: FloatArray
    variance_change: FloatArray
    mean_shift: FloatArray
    mean_shift_sigmas: FloatArray
    mean_distance: float

    def __repr__(self) -> str:
        angle = np.degrees(self.angles.max(initial=0))
        return f"Comparison(largest_angle={angle:.4g}°, mean_distance={self.mean_distance:.4g})"


def compare_models(
    first: Decomposition, second: Decomposition, n_components: int | None
) -> Comparison:
    from scipy.linalg import subspace_angles

    first_settings, second_settings = first.state.settings, second.state.settings
    if first_settings.preprocess != second_settings.preprocess:
        raise StreamPCAError(
            "The models are incompatible: the first was fitted with "
            f"{first_settings.format_option('preprocess')} and the second with "
            f"{second_settings.format_option('preprocess')}. Fit both with the same steps."
        )
    max_count = min(first.n_components, second.n_components)
    if n_components is not None and validate_count("n_components", n_components) > max_count:
        raise StreamPCAError(
            f"n_components={n_components} is more than the {max_count} that both models have."
        )
    order = _find_feature_order(first.state.features, second.state.features)
    is_shared = ~(first.masked | second.masked[order])
    if not is_shared.any():
        raise StreamPCAError("The models are incompatible: every column is masked in one of them.")
    # A component with no variance beyond rounding has an arbitrary direction.
    first_kept, second_kept = first.is_resolved, second.is_resolved
    first_basis = first.components[first_kept][:n_components, is_shared].T
    second_basis = second.components[second_kept][:n_components, order[is_shared]].T
    pair_count = min(first_basis.shape[1], second_basis.shape[1])
    pair_angles = [
        subspace_angles(first_basis[:, [i]], second_basis[:, [i]]) for i in range(pair_count)
    ]
    first_state, second_state = first.state.scatter_state, second.state.scatter_state
    shift = second_state.origin[order] - first_state.origin
    shift += second_state.offset[order] - first_state.offset
    shift[~is_shared] = np.nan
    with np.errstate(divide="ignore", invalid="ignore"):
        sigmas = np.where(shift == 0, 0.0, shift / np.sqrt(first.state.variance(first.ddof)))
    return Comparison(
        subspace_angles(first_basis, second_basis) if pair_count else np.empty(0),
        np.array([angle[0] if len(angle) else np.nan for angle in pair_angles]),
        second.variances[second_kept][:pair_count] / first.variances[first_kept][:pair_count],
        shift,
        sigmas,
        float(np.linalg.norm(shift[is_shared])),
    )


def _find_feature_order(first: Features, second: Features) -> IndexArray:
    """Return the index in ``second`` of each feature of ``first``."""
    order = first.find_permutation(second)
    if first.grid and second.grid:
        grid_order = first.grid.find_permutation(second.grid, "the second model", "the first")
        if grid_order is not None:
            indices = np.full(second.source_column_count, -1)
            indices[list(second.positions or range(second.count))] = np.arange(second.count)
            order = indices[grid_order[list(first.positions or range(first.count))]]
            if (order < 0).any():
                raise StreamPCAError(
                    "The models are incompatible: they contain different grid points. "
                    "Fit both with the same columns."
                )
    return np.arange(first.count) if order is None else order
