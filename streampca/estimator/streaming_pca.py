"""The public estimator class: its fitted attributes and its transformer methods."""

from collections.abc import Iterator
from typing import Any, Self, cast, overload

from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from streampca.api.model import PCAModel
from streampca.api.result_types import (
    ArrayResult,
    DataArray,
    LabeledSource,
    NumPyResult,
    PreservedArray,
)
from streampca.api.running_fit import RunningFit
from streampca.decomposition.probabilistic import ProbabilisticPCA
from streampca.errors import StreamPCAError
from streampca.estimator.attributes import FittedAttribute, get_edited_model, get_fit
from streampca.estimator.likelihood import LikelihoodMethods
from streampca.stats.moments import Moments


class StreamingPCA(ClassNamePrefixFeaturesOutMixin, TransformerMixin, LikelihoodMethods):  # type: ignore[misc]
    """Exact PCA in bounded memory: a replacement for ``PCA`` and ``IncrementalPCA``.

    As in scikit-learn, the parameters are validated by `fit` and `partial_fit`, every column of an
    array or data frame is used, and `transform` follows changes to ``components_``, ``mean_`` and
    ``explained_variance_``.

    Parameters
    ----------
    n_components, whiten, standardize, center, feature_weights
        As for `pca`.
    ddof : float, default 1
        As for `pca`, but with the default of scikit-learn.
    solver : {"auto", "scatter", "gram", "krylov"}, default "auto"
        As for `pca`. `partial_fit` needs the scatter matrix.
    window, half_life
        As for `Accumulator`.
    variable, sample_dims, columns, exclude, preprocess, precision, missing, absent
        As for `accumulate`.
    csv_options, allow_duplicate_times, workers, memory, client, device, storage_options, progress
        As for `accumulate`.
    copy, batch_size, svd_solver, tol, iterated_power, n_oversamples, power_iteration_normalizer, \
random_state
        Accepted for compatibility with scikit-learn. They have no effect, because the result is
        exact and the input is never modified.

    Attributes
    ----------
    components_ : ndarray, shape (k, p)
        The principal axes, in order of decreasing variance.
    explained_variance_, explained_variance_ratio_, singular_values_ : ndarray, shape (k,)
        The variance of each component, its fraction of the total, and its singular value.
    mean_, var_ : ndarray, shape (p,)
        The mean that `transform` subtracts, and the column variances with ``ddof=0``.
    noise_variance_ : float
        The mean of the discarded eigenvalues.
    n_components_, n_features_in_, n_samples_, n_samples_seen_ : int
        The numbers of components, input columns and rows.
    model_ : PCAModel
        The fitted model, which `save` accepts.
    moments_ : Moments or None
        The state of the rows so far. It is None for the Gram and Krylov solvers, and after
        `drop_moments`.

    Examples
    --------
    >>> import streampca as sp
    >>> estimator = sp.StreamingPCA(n_components=1)
    >>> for row in [0, 0], [3, 4], [6, 8]:
    ...     _ = estimator.partial_fit([row])
    >>> estimator.explained_variance_.round(9)
    array([25.])
    """

    components_ = FittedAttribute(lambda fit: fit.model.components, "Shape (k, p).")
    explained_variance_ = FittedAttribute(lambda fit: fit.model.variances, "Shape (k,).")
    explained_variance_ratio_ = FittedAttribute(lambda fit: fit.model.variance_ratio, "Shape (k,).")
    singular_values_ = FittedAttribute(lambda fit: fit.model.singular_values, "Shape (k,).")
    noise_variance_ = FittedAttribute(
        lambda fit: ProbabilisticPCA(get_edited_model(fit)).noise_variance,
        "The mean dropped variance.",
    )
    n_components_ = FittedAttribute(
        lambda fit: fit.pca_options.count or fit.model.n_components, "The number of components, k."
    )
    mean_ = FittedAttribute(lambda fit: fit.state.mean * fit.pca_options.center, "Shape (p,).")
    var_ = FittedAttribute(lambda fit: fit.state.variance(), "Shape (p,), dividing by n.")
    n_samples_ = FittedAttribute(lambda fit: fit.state.count, "The number of rows.")
    n_samples_seen_ = FittedAttribute(lambda fit: fit.state.count, "The number of rows.")

    @property
    def model_(self) -> PCAModel:
        """The `PCAModel`, which `save` accepts."""
        return get_edited_model(get_fit(self))

    @property
    def moments_(self) -> Moments | None:
        """The `Moments` of the rows so far."""
        state = get_fit(self).state
        return None if state.scatter_state.is_diagonal else state

    @property
    def _n_features_out(self) -> int:
        return self.model_.n_components

    @property
    def batch_size_(self) -> int:
        """The batch size that ``IncrementalPCA`` would use."""
        return self.batch_size or 5 * int(self.n_features_in_)

    def drop_moments(self) -> Self:
        """Discard the p × p scatter matrix, so that a pickle holds only O(kp) values.

        Returns
        -------
        StreamingPCA
            This estimator. It transforms and scores as before, but `partial_fit` is refused.

        Raises
        ------
        NotFittedError
            If the estimator is not fitted.

        Examples
        --------
        >>> import streampca as sp
        >>> sp.StreamingPCA(1).fit([[0, 0], [3, 4], [6, 8]]).drop_moments().moments_ is None
        True
        """
        fit = get_fit(self)
        self._fit = RunningFit(fit.model.drop_moments(), fit.pca_options)
        self._fit.attribute_values = fit.attribute_values
        return self

    @overload
    def fit_transform(
        self, X: LabeledSource, y: Any = None, sample_weight: Any = None
    ) -> DataArray: ...
    @overload
    def fit_transform[T: PreservedArray](
        self, X: T, y: Any = None, sample_weight: Any = None
    ) -> T: ...
    @overload
    def fit_transform(self, X: Any, y: Any = None, sample_weight: Any = None) -> NumPyResult: ...
    def fit_transform(self, X: Any, y: Any = None, sample_weight: Any = None) -> ArrayResult:
        """Call `fit` and then `transform`, which reads the source twice.

        Parameters
        ----------
        X, y, sample_weight
            As for `fit`.

        Returns
        -------
        array, shape (n, k)
            The scores, as for `transform`.

        Raises
        ------
        ValueError
            If ``X`` is an iterator, or as for `fit`.

        Examples
        --------
        >>> import streampca as sp
        >>> sp.StreamingPCA(1).fit_transform([[0, 0], [6, 8]]).round(6)
        array([[-5.],
               [ 5.]])
        """
        if isinstance(X, Iterator):
            raise StreamPCAError(
                f"fit_transform reads X twice, but a {type(X).__name__} can be read only once. "
                "Pass a list, or call fit and transform with separate iterators."
            )
        return cast("ArrayResult", self.fit(X, sample_weight=sample_weight).transform(X))

    @overload
    def transform(self, X: LabeledSource) -> DataArray: ...
    @overload
    def transform[T: PreservedArray](self, X: T) -> T: ...
    @overload
    def transform(self, X: Any) -> NumPyResult: ...
    def transform(self, X: Any) -> ArrayResult:
        """Project rows onto the components.

        Parameters
        ----------
        X : source
            Shape (n, p), in any form that `accumulate` accepts.

        Returns
        -------
        array, shape (n, k)
            The scores, in the array type that `PCAModel.transform` returns, or in the data frame
            type that ``set_output`` selects. A Dask array stays lazy.

        Raises
        ------
        NotFittedError
            If the estimator is not fitted.
        ValueError
            If ``X`` has other features than the fitted rows, or an invalid value.

        Examples
        --------
        >>> import streampca as sp
        >>> estimator = sp.StreamingPCA(1).fit([[0, 0], [3, 4], [6, 8]])
        >>> estimator.transform([[6, 8]]).round(6)
        array([[5.]])
        """
        check_is_fitted(self)
        scores = self.model_.transform(
            self._validate_input(X, reset=False), **self._get_apply_keywords(X)
        )
        return cast("ArrayResult", scores)

    @overload
    def inverse_transform[T: PreservedArray](self, X: T) -> T: ...
    @overload
    def inverse_transform(self, X: Any) -> NumPyResult: ...
    def inverse_transform(self, X: Any) -> NumPyResult | PreservedArray:
        """Reconstruct rows from their scores.

        Parameters
        ----------
        X : array, shape (n, k)
            The scores.

        Returns
        -------
        array, shape (n, p)
            The rows, as for `PCAModel.inverse_transform`.

        Raises
        ------
        NotFittedError
            If the estimator is not fitted.
        StreamPCAError
            If ``X`` has another shape, or an invalid value.

        Examples
        --------
        >>> import streampca as sp
        >>> estimator = sp.StreamingPCA(1).fit([[0, 0], [3, 4], [6, 8]])
        >>> estimator.inverse_transform([[5]]).round(6)
        array([[6., 8.]])
        """
        return cast("NumPyResult | PreservedArray", self.model_.inverse_transform(X))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.input_tags.allow_nan = self.missing != "error"
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags
