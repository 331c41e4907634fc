"""The matrices that follow from a state: covariance, correlation, precision and whitening."""

from dataclasses import dataclass
from typing import Literal, overload

import numpy as np

from streampca.array_types import FloatArray
from streampca.backends.gpu.matrix import symmetrize_on_device
from streampca.backends.selection import get_array_backend
from streampca.batches.devices import DeviceArray, copy_to_device, is_on_device, synchronize
from streampca.errors import StreamPCAError
from streampca.linalg.blas import symmetrize_lower
from streampca.linalg.cholesky import CholeskyFactor, get_rounding_level
from streampca.stats.base_moments import BaseMoments
from streampca.stats.shrinkage import Shrinkage, estimate_oas_shrinkage, shrink_covariance
from streampca.stats.whitening import (
    WhiteningMethod,
    compute_whitening_matrix,
    find_resolved_directions,
    validate_whitening_method,
)


@dataclass(frozen=True, eq=False, repr=False)
class MomentMatrices(BaseMoments):
    """The matrix methods of `Moments`."""

    @overload
    def covariance(
        self, ddof: float = 0, *, shrinkage: Shrinkage = None, on_device: Literal[False] = False
    ) -> FloatArray: ...

    @overload
    def covariance(
        self, ddof: float = 0, *, shrinkage: Shrinkage = None, on_device: bool
    ) -> DeviceArray: ...

    def covariance(
        self, ddof: float = 0, *, shrinkage: Shrinkage = None, on_device: bool = False
    ) -> FloatArray | DeviceArray:
        """Compute the covariance matrix.

        Parameters
        ----------
        ddof : float, default 0
            The divisor is the total weight minus ``ddof``.
        shrinkage : float or "oas", optional
            The weight, from 0 to 1, of the multiple of the identity that has the same trace.
            ``"oas"`` estimates it, as `oas_shrinkage` does.
        on_device : bool, default False
            If the rows were accumulated on a device, return a PyTorch or CuPy array there.

        Returns
        -------
        ndarray, shape (p, p)
            A new symmetric matrix, with NaN in the row and column of a masked feature.

        Raises
        ------
        StreamPCAError
            If ``ddof`` is not less than the total weight, or either parameter is out of range.

        Examples
        --------
        >>> import streampca as sp
        >>> sp.accumulate([[0, 0], [2, 6]]).covariance(shrinkage=0.5)
        array([[3. , 1.5],
               [1.5, 7. ]])
        """
        self.check_underflow()
        if on_device and is_on_device(lower := self.scatter_state.matrix):
            if shrinkage is None and not self.masked.any():
                matrix = symmetrize_on_device(lower)
                matrix /= self.get_divisor(ddof)
            else:
                matrix = copy_to_device(self.covariance(ddof, shrinkage=shrinkage), lower)
            synchronize(matrix)
            return matrix
        if shrinkage is None:
            return self._set_masked_to_nan(
                symmetrize_lower(self.scatter_state.scatter_lower / self.get_divisor(ddof))
            )
        return self._insert_masked_columns(
            shrink_covariance(self._compute_unmasked_covariance(ddof), shrinkage, self.weight)
        )

    def oas_shrinkage(self) -> float:
        """Estimate the shrinkage that ``shrinkage="oas"`` applies (Chen et al., 2010).

        Returns
        -------
        float
            The oracle approximating shrinkage, from 0 to 1.

        Raises
        ------
        StreamPCAError
            If the total weight is zero, or every column is masked.

        Examples
        --------
        >>> import streampca as sp
        >>> moments = sp.accumulate([[0, 0], [2, 6]], weights=[4, 5])
        >>> round(moments.oas_shrinkage(), 6)
        0.4
        """
        return estimate_oas_shrinkage(self._compute_unmasked_covariance(0), self.weight)

    def precision(self, ddof: float = 0, *, shrinkage: Shrinkage = None) -> FloatArray:
        """Compute the precision matrix, which is the inverse of `covariance`.

        Parameters
        ----------
        ddof : float, default 0
            The divisor is the total weight minus ``ddof``.
        shrinkage : float or "oas", optional
            Applied to the covariance matrix before it is inverted, as in `covariance`.

        Returns
        -------
        ndarray, shape (p, p)
            A new symmetric matrix, with NaN in the row and column of a masked feature.

        Raises
        ------
        StreamPCAError
            If `covariance` raises, or if the matrix is singular. The message names the cause.

        Examples
        --------
        >>> import streampca as sp
        >>> sp.accumulate([[1, 0], [-1, 0], [0, 2], [0, -2]]).precision().diagonal().round(9)
        array([2. , 0.5])
        """
        matrix, used = self._compute_unmasked_covariance(ddof), np.flatnonzero(~self.masked)
        if shrinkage is not None:
            shrink_covariance(matrix, shrinkage, self.weight)
        factor = CholeskyFactor.from_matrix(
            matrix, get_rounding_level(len(used), self.settings.is_single_precision)
        )
        del matrix
        remedy = "a larger shrinkage" if shrinkage else 'shrinkage="oas"'
        whitening_matrix = factor.require_full_rank(
            "The covariance matrix",
            self.count,
            lambda column: self.features.get_label(int(used[column])),
            f"Select other columns, or pass {remedy}.",
            self.compute_rounding_variances(ddof)[used],
        ).compute_whitening_matrix()
        return self._insert_masked_columns(whitening_matrix @ whitening_matrix.T)

    def correlation(self) -> FloatArray:
        """Compute the Pearson correlation matrix.

        Returns
        -------
        ndarray, shape (p, p)
            A new symmetric matrix, with NaN in the row and column of a constant or masked feature.

        Raises
        ------
        StreamPCAError
            If the total weight is zero.

        Examples
        --------
        >>> import streampca as sp
        >>> sp.accumulate([[0, 6], [2, 0]]).correlation()
        array([[ 1., -1.],
               [-1.,  1.]])
        """
        matrix = self.covariance()
        std = np.sqrt(matrix.diagonal())
        std[std == 0] = np.nan
        matrix /= std
        matrix /= std[:, np.newaxis]
        np.fill_diagonal(matrix, std / std)
        return symmetrize_lower(np.clip(matrix, -1, 1, out=matrix))

    def whitening_matrix(
        self, method: WhiteningMethod = "zca", ddof: float = 0, *, shrinkage: Shrinkage = None
    ) -> FloatArray:
        """Compute W such that ``(x - mean) @ W.T`` has the identity as its covariance matrix.

        A direction whose variance is within the rounding error of the sums, or of the input's
        dtype, is mapped to 0.

        Parameters
        ----------
        method : {"zca", "pca", "cholesky"}, default "zca"
            The symmetric W, which changes the rows least; the one whose rows are the scaled
            principal components; or the lower triangular one, which inverts the Cholesky factor.
        ddof : float, default 0
            The divisor is the total weight minus ``ddof``.
        shrinkage : float or "oas", optional
            Applied to the covariance matrix first, as in `covariance`.

        Returns
        -------
        ndarray, shape (p, p)
            A new matrix, with NaN in the row and column of a masked feature.

        Raises
        ------
        StreamPCAError
            If ``method`` is unknown, or `covariance` raises.

        Examples
        --------
        >>> import streampca as sp
        >>> moments = sp.accumulate([[2, 0], [-2, 0], [0, 4], [0, -4]])
        >>> moments.whitening_matrix("zca", ddof=2).diagonal().round(9)
        array([0.5 , 0.25])
        """
        validate_whitening_method(method)
        matrix, lower = self._compute_unmasked_covariance(ddof), self.scatter_state.matrix
        if shrinkage is not None:
            shrink_covariance(matrix, shrinkage, self.weight)
        variances, components = get_array_backend(lower).solve_eigenproblem(
            copy_to_device(matrix, lower),
            len(matrix),
            max_rank=len(matrix) if shrinkage else self.count - 1,
            single=self.settings.is_single_precision,
        )
        rounding_variances = self.compute_rounding_variances(ddof)[~self.masked]
        variances = variances * find_resolved_directions(variances, components, rounding_variances)
        return self._insert_masked_columns(compute_whitening_matrix(variances, components, method))

    def _compute_unmasked_covariance(self, ddof: float) -> FloatArray:
        matrix, used = self.covariance(ddof), ~self.masked
        if not used.any():
            raise StreamPCAError(
                f"All {self.n_features:,} columns are masked because of missing values under "
                f'missing="{self.settings.missing}", so there is no matrix to compute.'
            )
        return matrix if used.all() else matrix[np.ix_(used, used)]

    def _insert_masked_columns(self, matrix: FloatArray) -> FloatArray:
        if (used := ~self.masked).all():
            return matrix
        padded = np.full((self.n_features, self.n_features), np.nan)
        padded[np.ix_(used, used)] = matrix
        return padded
