"""The immutable result of a pass over data."""

from dataclasses import dataclass, replace
from typing import Any

from streampca.errors import InvalidValueError, StreamPCAError
from streampca.options import validate_number
from streampca.schema.features import Features
from streampca.stats.base_moments import list_segments, merge_pca_options
from streampca.stats.display import format_moments_html
from streampca.stats.moment_matrices import MomentMatrices
from streampca.stats.regression import Regression, fit_regression
from streampca.stats.rounding import merge_roundoffs, take_roundoff
from streampca.stats.scatter.missing_values import merge_with_missing_values
from streampca.stats.scatter.window import WindowRows
from streampca.stats.segments import Segment, compact_segments, get_max_segments
from streampca.stats.settings import Settings


@dataclass(frozen=True, eq=False, repr=False)
class Moments(MomentMatrices):
    """The count, mean and scatter matrix of some rows: an immutable value that merges with ``+``.

    ``Moments()`` is the empty state, the identity of ``+``. Other states come from `accumulate`
    or an `Accumulator`. ``+`` aligns named columns, and raises `StreamPCAError` if the states have
    different features or settings, or contain the same rows of a source or the same time steps.

    Attributes
    ----------
    count : int
        The number of rows, including those of weight zero.
    weight : float
        The total weight, which equals ``count`` for unweighted rows.
    dropped : int
        The number of rows excluded by ``missing="drop"`` or ``absent="skip"``.
    n_features : int
        The number of columns, p.
    feature_names : list of str or None
        The column names, or None if the data had none.
    mean : ndarray, shape (p,)
        The weighted mean of each column.
    scatter : ndarray, shape (p, p)
        The scatter matrix, Σw(x − x̄)(x − x̄)ᵀ.
    masked : ndarray of bool, shape (p,)
        The columns that are excluded for missing values. Their statistics are NaN.

    Examples
    --------
    >>> import streampca as sp
    >>> moments = sp.accumulate([[1, 2], [3, 6]]) + sp.accumulate([[5, 10]])
    >>> moments
    Moments(count=3, n_features=2)
    >>> moments.covariance(ddof=1)
    array([[ 4.,  8.],
           [ 8., 16.]])
    """

    def regress(self, targets: Any, predictors: Any = None, *, ridge: float = 0.0) -> Regression:
        """Fit some columns as linear functions of others, with an intercept.

        Parameters
        ----------
        targets : str, int, slice, or sequence of str, int or bool
            The t columns to predict, as names, positions, a slice or a mask.
        predictors : str, int, slice, or sequence of str, int or bool, optional
            The q columns to predict from. The default is all other columns.
        ridge : float, default 0
            The penalty on the sum of squared coefficients: ``alpha`` in scikit-learn's ``Ridge``.

        Returns
        -------
        Regression
            Its ``coefficients`` have shape (t, q), or (q,) for a scalar ``targets``.

        Raises
        ------
        StreamPCAError
            If a column is unknown or is both a target and a predictor, a target is masked, the
            total weight is zero, or the predictors' covariance matrix is singular.

        Examples
        --------
        >>> import streampca as sp
        >>> sp.accumulate([[0, 1], [1, 3], [2, 5]]).regress(1, ridge=2).coefficients.round(9)
        array([1.])
        """
        self.check_underflow()
        rounding_variances = self.compute_rounding_variances()
        ridge, single = validate_number("ridge", ridge), self.settings.is_single_precision
        return fit_regression(
            self.scatter_state,
            self.features,
            targets,
            predictors,
            ridge,
            single,
            rounding_variances,
        )

    def select(self, columns: Any) -> Moments:
        """Return the moments of a subset of the columns, without reading the data again.

        Parameters
        ----------
        columns : str, int, slice, or sequence of str, int or bool
            Names, positions, a slice or a mask.

        Returns
        -------
        Moments
            The state of the selected columns, in the given order.

        Raises
        ------
        StreamPCAError
            If a column is unknown, or none is selected.

        Examples
        --------
        >>> import streampca as sp
        >>> sp.accumulate([[1, 2, 3], [3, 6, 9]]).select([2, 0]).mean
        array([6., 2.])
        """
        selected = self.features.resolve_columns(columns)
        if not len(selected):
            raise StreamPCAError(f"columns={columns!r} selects no column. Select at least one.")
        window_rows = tuple(
            WindowRows(rows[:, selected], weights) for rows, weights in self.window_rows
        )
        state, features = self.scatter_state.take(selected), self.features.take(selected)
        if "l2" in self.settings.preprocess and len(selected) < self.n_features:
            features = replace(features, is_l2_subset=True)
        segments = tuple(replace(each, state=each.state.take(selected)) for each in self.segments)
        return replace(
            self,
            scatter_state=state,
            features=features,
            window_rows=window_rows,
            segments=segments,
            unit_roundoff=take_roundoff(self.unit_roundoff, selected),
        )

    def with_settings(self, settings: Settings, owner: str) -> Moments:
        """Return this state with the missing-value policy of ``settings``, to add rows to it."""
        self.settings.check_compatible(settings, owner)
        new_settings = replace(self.settings, missing=settings.missing)
        return replace(
            self,
            scatter_state=self.scatter_state.with_missing_policy(settings.missing),
            settings=new_settings,
        )

    def __add__(self, other: Moments) -> Moments:
        if not isinstance(other, Moments):
            return NotImplemented
        if not (self.n_features and other.n_features):
            return other if other.n_features else self
        settings = self.settings.merge(other.settings)
        order = self.features.find_permutation(other.features)
        quantity = self.features.quantity.merge(
            other.features.quantity, "the first", "The second state"
        )
        manifest = self.manifest + other.manifest
        self.manifest.check_no_duplicates(other.manifest)
        if not settings.allow_duplicate_times:
            manifest.check_distinct_times(quantity.calendar)
        try:
            state = merge_with_missing_values(
                self.scatter_state,
                other.scatter_state if order is None else other.scatter_state.take(order),
            )
            segments: tuple[Segment, ...] = ()
            max_count = get_max_segments(self.n_features, settings)
            if len(manifest) and max_count > 1 and not state.is_diagonal:
                added = list_segments(other)
                if order is not None:
                    added = [replace(each, state=each.state.take(order)) for each in added]
                segments = compact_segments(list_segments(self) + added, manifest, max_count)
        except InvalidValueError as error:
            raise self.features.describe_invalid_value(error) from None
        # Prefer the other state's features if ours are only a column count.
        is_unlabeled = order is None and self.features == Features.from_count(self.n_features)
        features = other.features if is_unlabeled and not self.features.grid else self.features
        total_count = self.count + self.dropped + other.count + other.dropped
        return Moments(
            state,
            features if features.quantity is quantity else replace(features, quantity=quantity),
            settings,
            manifest,
            total_count - state.count,
            segments=segments,
            shared_digest=self.shared_digest or other.shared_digest,
            unit_roundoff=merge_roundoffs(
                self.unit_roundoff, take_roundoff(other.unit_roundoff, order)
            ),
            pca_options=merge_pca_options(self, other),
        )

    def __radd__(self, other: int) -> Moments:
        # ``sum`` starts from 0.
        return self if isinstance(other, int) and other == 0 else NotImplemented

    def __repr__(self) -> str:
        weight = "" if self.weight == self.count else f", weight={self.weight:g}"
        return f"Moments(count={self.count}{weight}, n_features={self.n_features})"

    def _repr_html_(self) -> str:
        return format_moments_html(self)

    def __sizeof__(self) -> int:
        states = [self.scatter_state, *(segment.state for segment in self.segments)]
        window_bytes = sum(rows.nbytes for rows, _ in self.window_rows)
        return sum(state.__sizeof__() for state in states) + window_bytes
