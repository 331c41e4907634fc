"""Distances between sets of rows, computed from their moments."""

from streampca.api.model import PCAModel
from streampca.decomposition.serialization import get_moments
from streampca.errors import StreamPCAError
from streampca.stats.accumulator import Accumulator
from streampca.stats.frechet import compute_frechet_distance
from streampca.stats.moments import Moments


def frechet_distance(
    first: Moments | Accumulator | PCAModel,
    second: Moments | Accumulator | PCAModel,
    ddof: float = 1,
) -> float:
    """Compute the squared Fréchet distance between two fitted Gaussians, as FID reports it.

    Parameters
    ----------
    first, second : Moments, Accumulator or PCAModel
        States with the same features. Named columns are matched by name.
    ddof : float, default 1
        The covariances divide by the total weight minus ``ddof``. FID uses 1.

    Returns
    -------
    float
        ‖μ₁ − μ₂‖² + tr(Σ₁ + Σ₂ − 2(Σ₁Σ₂)^½), which is real even if a covariance is singular.

    Raises
    ------
    StreamPCAError
        If the states have different features, masked columns or preprocessing, or too few rows.

    Examples
    --------
    >>> import streampca as sp
    >>> sp.frechet_distance(sp.accumulate([[-1], [1]]), sp.accumulate([[0], [6]]), ddof=0)
    13.0
    """
    for name, value in ("first", first), ("second", second):
        if not isinstance(value, Moments | Accumulator | PCAModel):
            raise StreamPCAError(
                f"{name} must be Moments, an Accumulator or a model, not {type(value).__name__}. "
                "Pass accumulate(data) for data, or load(path) for a state file."
            )
    return compute_frechet_distance(get_moments(first), get_moments(second), ddof)
