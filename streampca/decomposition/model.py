"""The fields and derived attributes of a fitted model."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from streampca.array_types import BoolArray, FloatArray
from streampca.decomposition.pca_options import PCAOptions
from streampca.decomposition.projection import Centering, Projection
from streampca.decomposition.scaling import combine_factors
from streampca.stats.base_moments import get_read_only_view
from streampca.stats.moments import Moments
from streampca.stats.whitening import find_resolved_directions

ARRAY_FIELDS = (
    "components",
    "variances",
    "scale",
    "feature_weights",
    "residuals",
    "next_variances",
)


@dataclass(frozen=True, eq=False, repr=False)
class Decomposition:
    """The immutable result of a solver. Its subclass `PCAModel` adds the methods that read data.

    Attributes
    ----------
    state : Moments
        The fitted moments. A wide-data solver stores only the diagonal of the scatter matrix.
    pca_options : PCAOptions
        The options that the model was solved with.
    components : ndarray, shape (k, p)
        Orthonormal rows, in order of decreasing variance. NaN in masked columns.
    variances : ndarray, shape (k,)
        The eigenvalues: the variance along each component.
    scale : ndarray, shape (p,), or None
        The divisor of each column with ``standardize=True``; 1 for a constant column.
    feature_weights : ndarray, shape (p,), or None
        The multiplier of each column, applied after ``scale``.
    total_variance, dropped_variance : float
        The sum of all eigenvalues, and the sum of the discarded ones.
    solver : {"scatter", "gram", "krylov"}
        The solver that was used.
    passes : int
        The number of passes over the data.
    residuals : ndarray, shape (k,), or None
        ‖Su − λu‖ / λ for each component, from the Krylov solver.
    next_variances : ndarray or None
        The largest discarded eigenvalues, if a wide-data solver computed them.

    Examples
    --------
    >>> import streampca as sp
    >>> model = sp.pca([[-3, 0], [3, 0], [0, -1], [0, 1]], 1)
    >>> model.variances.round(6), model.variance_ratio.round(6)
    (array([4.5]), array([0.9]))
    """

    state: Moments
    pca_options: PCAOptions
    components: FloatArray
    variances: FloatArray
    scale: FloatArray | None
    feature_weights: FloatArray | None
    total_variance: float
    dropped_variance: float
    solver: str = "scatter"
    passes: int = 1
    residuals: FloatArray | None = None
    next_variances: FloatArray | None = None

    def __post_init__(self) -> None:
        for name in ARRAY_FIELDS:
            if (array := getattr(self, name)) is not None:
                object.__setattr__(self, name, get_read_only_view(array))

    @property
    def moments(self) -> Moments | None:
        """The fitted moments, or None from a wide-data solver, which forms no scatter matrix."""
        return None if self.state.scatter_state.is_diagonal else self.state

    @property
    def masked(self) -> BoolArray:
        """Whether each column is excluded because of missing values, shape (p,)."""
        return self.state.masked

    @property
    def variance_ratio(self) -> FloatArray:
        """Each component's fraction of the total variance, shape (k,); zeros for constant data."""
        return self.variances / (self.total_variance or 1.0)

    @property
    def singular_values(self) -> FloatArray:
        """The singular values of the data matrix after centering and scaling, shape (k,)."""
        return np.sqrt(self.variances * self.state.get_divisor(self.ddof))

    @property
    def mean(self) -> FloatArray:
        """The row that ``transform`` subtracts, shape (p,); zeros with ``center=False``."""
        return self.state.mean if self.pca_options.center else np.where(self.masked, np.nan, 0.0)

    @property
    def count(self) -> int:
        """The number of fitted rows, N."""
        return self.state.count

    @property
    def n_features(self) -> int:
        """The number of columns, p."""
        return self.state.n_features

    @property
    def n_components(self) -> int:
        """The number of components, k."""
        return len(self.variances)

    @property
    def feature_names(self) -> list[str] | None:
        """The column names, or None if the data had none."""
        return self.state.feature_names

    @property
    def ddof(self) -> float:
        """The delta degrees of freedom: variances divide by the total weight minus ``ddof``."""
        return self.pca_options.ddof

    @property
    def factors(self) -> FloatArray:
        """The multiplier of each centered column, shape (p,); 0 for a masked column."""
        factors = combine_factors(self.scale, self.feature_weights)
        return np.where(self.masked, 0.0, 1.0 if factors is None else factors)

    @property
    def rounding_variances(self) -> FloatArray:
        """A bound on the variance of the input dtype's rounding in each scaled column."""
        return self.state.compute_rounding_variances(self.ddof) * self.factors * self.factors

    @property
    def is_resolved(self) -> BoolArray:
        """Whether each component has more variance than rounding explains, shape (k,)."""
        components = np.nan_to_num(self.components)
        return find_resolved_directions(self.variances, components, self.rounding_variances)

    def drop_moments(self) -> Self:
        """Return a copy without the p × p scatter matrix, for a small file or pickle.

        Returns
        -------
        PCAModel
            It transforms as this model does, but cannot be updated, merged or solved again, and
            has no Mahalanobis distance.

        Examples
        --------
        >>> import streampca as sp
        >>> sp.pca([[0, 0], [3, 4], [6, 8]], 1).drop_moments().moments is None
        True
        """
        scatter_state = self.state.scatter_state.to_diagonal()
        state = replace(self.state, scatter_state=scatter_state, segments=(), window_rows=())
        return replace(self, state=state)

    @cached_property
    def projection(self) -> Projection:
        """The affine map from rows to scores, including scaling and whitening."""
        matrix = np.ascontiguousarray((np.nan_to_num(self.components) * self.factors).T)
        if self.pca_options.whiten:
            # An unresolved component scores 0: dividing would amplify rounding error.
            std = np.sqrt(self.variances)
            matrix *= np.divide(1, std, out=np.zeros_like(std), where=self.is_resolved)
        centering = Centering.from_state(
            self.state.scatter_state, self.state.settings.missing, self.pca_options.center
        )
        return Projection(centering, matrix)
