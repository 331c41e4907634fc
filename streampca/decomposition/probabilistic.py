"""A PCA model as a normal distribution (Tipping and Bishop, 1999).

It has the model's variances along the components, and one noise variance in all other directions.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from streampca.array_types import Array, FloatArray
from streampca.batches.devices import is_on_device, to_host
from streampca.decomposition.model import Decomposition
from streampca.decomposition.projection import Centering
from streampca.errors import StreamPCAError
from streampca.execution.planning.job import Job
from streampca.execution.tasks.transform import transform_to_memory
from streampca.options import Options


@dataclass(frozen=True)
class ProbabilisticPCA:
    model: Decomposition
    given_noise_variance: float | None = None

    @property
    def _feature_count(self) -> int:
        return int(np.count_nonzero(self.model.factors))

    @property
    def noise_variance(self) -> float:
        """The noise variance: the mean of the discarded eigenvalues among the first min(N, p)."""
        if self.given_noise_variance is not None:
            return self.given_noise_variance
        sample_count = max(self.model.count, math.ceil(self.model.state.weight))
        dropped_count = min(sample_count, self._feature_count) - self.model.n_components
        return self.model.dropped_variance / dropped_count if dropped_count > 0 else 0.0

    def _build_matrix(
        self, eigenvalues: FloatArray, residual_eigenvalue: float, factor_exponent: int
    ) -> FloatArray:
        components, factors = self.model.components, self.model.factors
        matrix: FloatArray = (components.T * (eigenvalues - residual_eigenvalue)) @ components
        matrix[np.diag_indices_from(matrix)] += residual_eigenvalue
        scale = np.where(factors, factors, np.nan) ** factor_exponent
        matrix *= np.outer(scale, scale)
        return matrix

    def _get_component_variances(self) -> FloatArray:
        return np.maximum(self.model.variances, self.noise_variance)

    def compute_covariance(self) -> FloatArray:
        return self._build_matrix(self._get_component_variances(), self.noise_variance, -1)

    def _compute_noise_precision(self) -> float:
        has_all_components = self.model.n_components == self._feature_count
        model = self.model
        if has_all_components:
            is_singular = not model.is_resolved.all()
        else:
            # The noise variance is a lower bound on the variance of every direction.
            residual_shares = (1 - np.nansum(model.components**2, axis=0)).clip(0)
            residual_dimension = max(1, self._feature_count - model.n_components)
            rounding_variance = residual_shares @ model.rounding_variances / residual_dimension
            is_singular = self.noise_variance <= rounding_variance
        if is_singular:
            raise StreamPCAError(
                "The model's covariance is singular: the data has no variance beyond rounding in "
                "some directions. Pass n_components less than its rank, not "
                f"{model.n_components}."
            )
        return 0.0 if has_all_components else 1 / self.noise_variance

    def compute_precision(self) -> FloatArray:
        noise_precision = self._compute_noise_precision()
        return self._build_matrix(1 / self._get_component_variances(), noise_precision, 1)

    def compute_log_likelihood(self, job: Job, options: Options) -> FloatArray:
        model, factors = self.model, self.model.factors
        noise_precision = self._compute_noise_precision()
        residual_dimension = self._feature_count - model.n_components
        log_factors = np.log(factors[factors > 0])
        log_normalizer = np.log(self._get_component_variances()).sum() - 2 * log_factors.sum()
        log_noise_term = residual_dimension * math.log(noise_precision or 1)
        log_normalizer += self._feature_count * math.log(2 * math.pi) - log_noise_term
        log_density = _LogDensity(
            replace(model.projection.centering, missing=job.settings.missing),
            factors,
            np.nan_to_num(model.components),
            1 / self._get_component_variances(),
            noise_precision,
            float(log_normalizer),
        )
        return transform_to_memory(job, log_density, np.dtype(np.float64), options)[:, 0]


@dataclass(frozen=True, eq=False, repr=False)
class _LogDensity:
    centering: Centering
    factors: FloatArray
    components: FloatArray
    component_precisions: FloatArray
    noise_precision: float
    log_normalizer: float
    output_count: int = 1

    def __call__(self, rows: Any, out: Array) -> None:
        rows = to_host(rows) if is_on_device(rows) else rows
        self.centering.check_values(rows)
        for row_range, tile in self.centering.iterate_tiles(rows):
            tile -= self.centering.offset
            tile *= self.factors
            scores = tile @ self.components.T
            tile -= scores @ self.components
            squared_distance = scores**2 @ self.component_precisions
            squared_distance += self.noise_precision * np.einsum("ij,ij->i", tile, tile)
            out[row_range, 0] = -(squared_distance + self.log_normalizer) / 2
