"""Inverting a covariance matrix, or explaining why it is singular."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from streampca.array_types import FloatArray, IndexArray
from streampca.errors import StreamPCAError
from streampca.formatting import format_list


def get_rounding_level(feature_count: int, single: bool) -> float:
    """Return the fraction of a column's variance below which its residual is rounding error."""
    if single:
        return float(np.finfo(np.float32).eps) * (32 + 8 * math.sqrt(feature_count))
    return float(np.finfo(np.float64).eps) * (64 + 4 * feature_count)


class CholeskyFactor(NamedTuple):
    """A pivoted Cholesky factor of the correlation matrix, which is independent of units.

    The columns ``pivots[rank:]`` are constant, or linear combinations of the others to within
    rounding.
    """

    lower: FloatArray
    pivots: IndexArray
    std: FloatArray
    rank: int

    @staticmethod
    def from_matrix(matrix: FloatArray, rounding_level: float) -> CholeskyFactor:
        from scipy.linalg import lapack

        std = np.sqrt(matrix.diagonal())
        scale = np.where(std, std, 1.0)
        work = matrix / scale
        work /= scale[:, np.newaxis]
        lower, pivots, rank, _ = lapack.dpstrf(work.T, tol=rounding_level, lower=1, overwrite_a=1)
        lower[:, rank:] = 0
        return CholeskyFactor(np.tril(lower), pivots.astype(np.intp) - 1, std, int(rank))

    def compute_whitening_matrix(self, floor: float = 0.0) -> FloatArray:
        """Return W such that WWᵀ is the inverse.

        A linearly dependent column is given the fraction ``floor`` of its variance as residual.
        """
        from scipy.linalg import lapack

        lower, dependent = np.array(self.lower, order="F"), np.arange(self.rank, len(self.pivots))
        lower[dependent, dependent] = math.sqrt(floor)
        inverse, _ = lapack.dtrtri(lower, lower=1, overwrite_c=1)
        whitening_matrix: FloatArray = inverse.T[np.argsort(self.pivots)]
        whitening_matrix /= self.std[:, np.newaxis]
        return whitening_matrix

    def solve(self, right_hand_side: FloatArray) -> FloatArray:
        from scipy.linalg import cho_solve

        std, solution = self.std[:, np.newaxis], np.empty_like(right_hand_side)
        solution[self.pivots] = cho_solve((self.lower, True), (right_hand_side / std)[self.pivots])
        return solution / std

    def measure_rounding(self, rounding_variances: FloatArray) -> FloatArray:
        """Return the rounding variance of each pivot's residual, relative to its variance.

        ``rounding_variances`` bounds the variance of each column's rounding in the input.
        """
        from scipy.linalg import lapack

        leading = self.pivots[: self.rank]
        relative_variances = rounding_variances[leading] / self.std[leading] ** 2
        # As for most float64 input: no factor of this rank is ill-conditioned enough to matter.
        if relative_variances.sum() < 1e-24:
            return np.zeros(self.rank)
        inverse, _ = lapack.dtrtri(self.lower[: self.rank, : self.rank], lower=1)
        ratios: FloatArray = np.einsum("ij,ij,j->i", inverse, inverse, relative_variances)
        return ratios

    def require_full_rank(
        self,
        subject: str,
        row_count: int,
        get_label: Callable[[int], str],
        remedy: str,
        rounding_variances: FloatArray | None = None,
    ) -> CholeskyFactor:
        """Return the factor, or raise an error that names the cause of the singularity."""
        from scipy.linalg import solve_triangular

        feature_count, rank = len(self.pivots), self.rank
        if rank == feature_count:
            if rounding_variances is None:
                return self
            if not (is_rounding := self.measure_rounding(rounding_variances) >= 1).any():
                return self
            cause = (
                f"column {get_label(int(self.pivots[is_rounding.argmax()]))} is constant, or a "
                "linear combination of others, to within the rounding of the input's dtype"
            )
        elif len(constant := np.flatnonzero(self.std == 0)):
            names = format_list([get_label(column) for column in constant.tolist()])
            cause = f"column {names} is" if len(constant) == 1 else f"the columns {names} are"
            cause += " constant"
        elif row_count <= feature_count:
            cause = f"{row_count:,} rows cannot span {feature_count:,} columns"
        else:
            coefficients = solve_triangular(self.lower[:rank, :rank].T, self.lower[rank, :rank])
            magnitudes = np.abs(coefficients)
            others = np.sort(self.pivots[:rank][magnitudes > 1e-4 * magnitudes.max()])
            cause = (
                f"column {get_label(int(self.pivots[rank]))} is a linear combination of "
                f"{format_list([get_label(column) for column in others.tolist()])}"
            )
        raise StreamPCAError(f"{subject} is singular: {cause}. {remedy}")
