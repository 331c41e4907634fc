"""The estimator's methods that interpret the components as a probabilistic PCA model."""

from typing import Any

import numpy as np

from streampca.array_types import FloatArray
from streampca.decomposition.probabilistic import ProbabilisticPCA
from streampca.estimator.fitting import FitMethods
from streampca.execution.planning.opening import open_aligned_job
from streampca.options import parse_options


class LikelihoodMethods(FitMethods):
    """The methods of `StreamingPCA` for the normal distribution of Tipping and Bishop (1999)."""

    def _create_distribution(self) -> ProbabilisticPCA:
        return ProbabilisticPCA(self.model_, self._fit.attribute_values.get("noise_variance_"))

    def get_covariance(self) -> FloatArray:
        """Compute the covariance matrix of the probabilistic PCA model.

        Returns
        -------
        ndarray, shape (p, p)
            The covariance along the components, plus isotropic noise of ``noise_variance_``.

        Raises
        ------
        NotFittedError
            If the estimator is not fitted.

        Examples
        --------
        >>> import streampca as sp
        >>> estimator = sp.StreamingPCA(1, ddof=0).fit([[-2, -1], [-2, 1], [2, -1], [2, 1]])
        >>> estimator.get_covariance().diagonal().round(9)
        array([4., 1.])
        """
        return self._create_distribution().compute_covariance()

    def get_precision(self) -> FloatArray:
        """Compute the precision matrix of the probabilistic PCA model.

        Returns
        -------
        ndarray, shape (p, p)
            The inverse of `get_covariance`.

        Raises
        ------
        NotFittedError
            If the estimator is not fitted.
        StreamPCAError
            If the covariance matrix is singular.

        Examples
        --------
        >>> import streampca as sp
        >>> estimator = sp.StreamingPCA(1, ddof=0).fit([[-2, -1], [-2, 1], [2, -1], [2, 1]])
        >>> estimator.get_precision().diagonal().round(9)
        array([0.25, 1.  ])
        """
        return self._create_distribution().compute_precision()

    def score_samples(self, X: Any) -> FloatArray:
        """Compute each row's log-likelihood under the probabilistic PCA model.

        Parameters
        ----------
        X : source
            Shape (n, p), in any form that `accumulate` accepts.

        Returns
        -------
        ndarray, shape (n,)
            The log-likelihoods, with NaN for a row that ``missing`` drops.

        Raises
        ------
        NotFittedError
            If the estimator is not fitted.
        ValueError
            If the covariance matrix is singular, or as for `transform`.

        Examples
        --------
        >>> import streampca as sp
        >>> estimator = sp.StreamingPCA(1, ddof=0).fit([[-2, -1], [-2, 1], [2, -1], [2, 1]])
        >>> estimator.score_samples([[0, 0], [2, 1]]).round(3)
        array([-2.531, -3.531])
        """
        distribution = self._create_distribution()
        options = parse_options(self._get_apply_keywords(X))
        job = open_aligned_job(self._validate_input(X, reset=False), options, self.model_.state)
        return distribution.compute_log_likelihood(job, options)

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Compute the mean log-likelihood of the rows.

        Parameters
        ----------
        X : source
            Shape (n, p), in any form that `accumulate` accepts.
        y : None
            Ignored.
        sample_weight : array-like of shape (n,), optional
            The weights of the mean.

        Returns
        -------
        float
            The mean of `score_samples`, excluding the rows that ``missing`` drops.

        Raises
        ------
        NotFittedError, ValueError
            As for `score_samples`.

        Examples
        --------
        >>> import streampca as sp
        >>> estimator = sp.StreamingPCA(1, ddof=0).fit([[-2, -1], [-2, 1], [2, -1], [2, 1]])
        >>> round(estimator.score([[0, 0], [2, 1]]), 3)
        -3.031
        """
        scores = self.score_samples(X)
        return float(
            np.ma.average(np.ma.array(scores, mask=np.isnan(scores)), weights=sample_weight)
        )
