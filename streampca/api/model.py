"""The fitted model, with the methods that read data."""

from typing import Any, Self, Unpack, cast, overload

from streampca.api.inverse_transform import reconstruct_rows
from streampca.api.labeled import compute_scores, create_model_dataset
from streampca.api.outliers import OutlierMethods
from streampca.api.result_types import (
    ArrayResult,
    DataArray,
    Dataset,
    LabeledSource,
    NumPyResult,
    PreservedArray,
)
from streampca.decomposition.display import format_model_html
from streampca.decomposition.model import Decomposition
from streampca.monitoring.drift import Comparison, compare_models
from streampca.options import PathLike, TransformKeywords, parse_options


class PCAModel(OutlierMethods):
    """Principal components, with the state that they were solved from. `pca` creates one.

    Attributes
    ----------
    components : ndarray, shape (k, p)
        Orthonormal rows, in order of decreasing variance. Masked columns are NaN.
    variances : ndarray, shape (k,)
        The eigenvalues: the variance along each component.
    scale : ndarray, shape (p,), or None
        The divisor of each column, if standardized. It is 1 for a constant column.
    feature_weights : ndarray, shape (p,), or None
        The factor of each column, applied after ``scale``.
    total_variance, dropped_variance : float
        The sum of all eigenvalues, and of the discarded ones.
    solver : {"scatter", "gram", "krylov"}
        The solver that computed the components.
    passes : int
        The number of passes over the data.
    residuals : ndarray, shape (k,), or None
        For the Krylov solver, ‖Su − λu‖ / λ for each component.
    next_variances : ndarray or None
        The largest discarded eigenvalues, if the Gram or Krylov solver computed them.

    Examples
    --------
    >>> import streampca as sp
    >>> model = sp.pca([[0, 0], [3, 4], [6, 8]], 1)
    >>> model.components.round(6)
    array([[0.6, 0.8]])
    >>> model.transform([[6, 8]]).round(6)
    array([[5.]])
    """

    @classmethod
    def from_decomposition(cls, decomposition: Decomposition) -> Self:
        """Wrap a solver's result without copying it. For internal use."""
        model = cls.__new__(cls)
        vars(model).update(vars(decomposition))
        return model

    def to_xarray(self) -> Dataset:
        """Return the model's arrays on the dimensions and coordinates of the input.

        Returns
        -------
        xarray.Dataset
            ``components``, ``variances``, ``variance_ratio`` and ``mean``, and ``scale`` and
            ``feature_weights`` if the model has them. Masked and unselected grid points are NaN.

        Raises
        ------
        StreamPCAError
            If xarray is not installed. The error is also an `ImportError`.

        Examples
        --------
        >>> import numpy as np, streampca as sp
        >>> images = np.random.default_rng(0).normal(size=(20, 3, 4))
        >>> sp.pca(images, 2).to_xarray().components.shape
        (2, 3, 4)
        """
        return create_model_dataset(self)

    @overload
    def transform(
        self,
        source: Any,
        out: PathLike,
        *,
        dtype: Any = None,
        overwrite: bool = False,
        **options: Unpack[TransformKeywords],
    ) -> None: ...
    @overload
    def transform(
        self,
        source: LabeledSource,
        out: None = None,
        *,
        dtype: Any = None,
        **options: Unpack[TransformKeywords],
    ) -> DataArray: ...
    @overload
    def transform[T: PreservedArray](
        self,
        source: T,
        out: None = None,
        *,
        dtype: Any = None,
        **options: Unpack[TransformKeywords],
    ) -> T: ...
    @overload
    def transform(
        self,
        source: Any,
        out: None = None,
        *,
        dtype: Any = None,
        **options: Unpack[TransformKeywords],
    ) -> NumPyResult: ...
    def transform(
        self,
        source: Any,
        out: PathLike | None = None,
        *,
        dtype: Any = None,
        overwrite: bool = False,
        **options: Unpack[TransformKeywords],
    ) -> ArrayResult | None:
        """Project rows onto the components.

        Parameters
        ----------
        source : source
            Shape (n, p), in any form that `accumulate` accepts, or one row of shape (p,).
        out : str or path-like, optional
            A .zarr, .npy, .parquet, .csv or .nc path to stream the scores to.
        dtype : {"float16", "float32", "float64"}, optional
            The default is float32 for float32, float16 or bfloat16 input, and otherwise float64.
        overwrite : bool, default False
            Replace a Zarr, Parquet or NetCDF ``out`` even if it does not hold earlier scores. The
            source and the data that the model was fitted to are never replaced.
        **options
            ``columns``, the source's column for each feature, in order, if it has other names or
            none; ``keep``, the input columns to copy to a Parquet or CSV output; and the options
            of `accumulate` from ``variable`` to ``progress``.

        Returns
        -------
        array, shape (n, k), or None
            The scores, or None if ``out`` is given. Dask, xarray, PyTorch and CuPy input gives an
            array of the same library, and any other source gives a NumPy array.

        Raises
        ------
        StreamPCAError
            If the source lacks the model's features or has an invalid value, an option is invalid,
            the scores do not fit in ``memory``, or ``out`` would destroy data or cannot be written.
        TypeError
            If an option is unknown.

        Examples
        --------
        >>> import streampca as sp
        >>> sp.pca([[0, 0], [3, 4], [6, 8]], 1).transform([[0, 0], [6, 8]]).round(6)
        array([[-5.],
               [ 5.]])
        """
        parsed_options = parse_options(options, TransformKeywords)
        scores = compute_scores(
            self.projection, self.state, source, out, dtype, parsed_options, overwrite=overwrite
        )
        return cast("ArrayResult | None", scores)

    @overload
    def inverse_transform[T: PreservedArray](self, scores: T) -> T: ...
    @overload
    def inverse_transform(self, scores: Any) -> NumPyResult: ...
    def inverse_transform(self, scores: Any) -> NumPyResult | PreservedArray:
        """Reconstruct rows from their scores. The ``preprocess`` steps are not undone.

        Parameters
        ----------
        scores : array, shape (n, k) or (k,)
            The output of `transform`.

        Returns
        -------
        array, shape (n, p) or (p,)
            A lazy Dask array, a PyTorch tensor or a CuPy array if ``scores`` is one, and otherwise
            a NumPy array.

        Raises
        ------
        StreamPCAError
            If ``scores`` has another shape, or an infinite or too large value.

        Examples
        --------
        >>> import streampca as sp
        >>> sp.pca([[0, 0], [3, 4], [6, 8]], 1).inverse_transform([[5]]).round(6)
        array([[6., 8.]])
        """
        return cast("NumPyResult | PreservedArray", reconstruct_rows(self, scores))

    def compare(self, other: PCAModel, n_components: int | None = None) -> Comparison:
        """Measure the drift of the components and the mean from this model to another.

        Parameters
        ----------
        other : PCAModel
            A model of the same features.
        n_components : int, optional
            Compare only this many leading components.

        Returns
        -------
        Comparison
            The principal angles, the change of each variance, and the shift of the mean.

        Raises
        ------
        StreamPCAError
            If the models have different features or ``preprocess`` steps, or either has fewer
            than ``n_components`` components.
        TypeError
            If ``other`` is not a model.

        Examples
        --------
        >>> import streampca as sp
        >>> first, second = sp.pca([[0, 0], [2, 0]], 1), sp.pca([[3, 4], [5, 4]], 1)
        >>> round(first.compare(second).mean_distance, 6)
        5.0
        """
        if not isinstance(other, PCAModel):
            raise TypeError(f"other must be a PCAModel, not {type(other).__name__}.")
        return compare_models(self, other, n_components)

    def _repr_html_(self) -> str:
        return format_model_html(self)

    def __repr__(self) -> str:
        return (
            f"PCAModel(count={self.count}, n_features={self.n_features}, "
            f"n_components={self.n_components}, explained={self.variance_ratio.sum():.1%}, "
            f"ddof={self.ddof})"
        )
