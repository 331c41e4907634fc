"""Fitting the estimator, with scikit-learn's validation of in-memory input."""

import math
from dataclasses import replace
from operator import attrgetter
from typing import Any, Self

import numpy as np
from sklearn.utils.validation import check_array, validate_data

from streampca.api.fitting import fit_source
from streampca.api.running_fit import RunningFit
from streampca.batches.devices import is_on_device
from streampca.batches.dtypes import is_bfloat16, is_real_dtype
from streampca.batches.frames import is_frame, is_plain_frame
from streampca.batches.masks import has_mask
from streampca.batches.validation import to_real_array
from streampca.decomposition.pca_options import PCAOptions
from streampca.decomposition.solvers.selection import validate_solver
from streampca.errors import StreamPCAError
from streampca.estimator.parameters import EstimatorParameters
from streampca.execution.planning.applicability import check_variable_applies
from streampca.execution.planning.opening import open_job
from streampca.execution.tasks.moments import extend_moments
from streampca.schema.features import Features
from streampca.sources.discovery import is_in_memory
from streampca.stats.accumulator import Accumulator
from streampca.stats.moments import Moments
from streampca.stats.settings import SAVED_OPTIONS

_get_state_parameters = attrgetter(
    *(name for name in SAVED_OPTIONS if name != "on_change"), "solver"
)
# These need no conversion. scikit-learn converts any other dtype to the first.
_REAL_DTYPES = [np.dtype(code) for code in "dfe?bBhHiIlLqQg"]


class FitMethods(EstimatorParameters):
    """The methods of `StreamingPCA` that change its state."""

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Fit the components to ``X``, discarding any earlier fit.

        Parameters
        ----------
        X : source
            Shape (n, p), in any form that `accumulate` accepts.
        y : None
            Ignored.
        sample_weight : array-like of shape (n,) or str, optional
            Row weights, or the name of their column. A weight of w counts as w copies of the row.

        Returns
        -------
        StreamingPCA
            This estimator.

        Raises
        ------
        ValueError
            If scikit-learn's validation rejects ``X``, or as for `pca`. An earlier fit is kept.

        Examples
        --------
        >>> import streampca as sp
        >>> sp.StreamingPCA(1).fit([[0, 0], [3, 4], [6, 8]]).components_.round(6)
        array([[0.6, 0.8]])
        """
        pca_options = self._create_pca_options()
        has_weight_column = isinstance(sample_weight, str)
        is_table = self._is_table(X, reset=True, has_weight_column=has_weight_column)
        source = X if has_weight_column else self._validate_input(X, reset=True)
        settings = replace(self._create_settings(), mask=self._masks_empty_columns(X, is_table))
        options = self._create_fit_options(source, sample_weight)
        model = fit_source(source, options, settings, pca_options, self.solver)
        if model.n_components > max(model.count, math.ceil(model.state.weight)):
            raise StreamPCAError(
                f"n_components={model.n_components} is more than the data's {model.count} "
                f"sample(s). Request at most {model.count}."
            )
        return self._set_new_fit(RunningFit(model, pca_options), model.state.features, X, is_table)

    def partial_fit(
        self, X: Any, y: Any = None, check_input: bool = True, *, sample_weight: Any = None
    ) -> Self:
        """Add rows to the fit. The components are solved when they are next accessed.

        Parameters
        ----------
        X : source
            Shape (n, p), in any form that `accumulate` accepts, or one row of shape (p,).
        y, check_input
            Ignored.
        sample_weight : array-like of shape (n,) or str, optional
            As for `fit`.

        Returns
        -------
        StreamingPCA
            This estimator.

        Raises
        ------
        ValueError
            If ``X`` has other features than the earlier rows or overlaps them, or a parameter such
            as ``precision`` has changed since they were added; or as for `fit`.

        Examples
        --------
        >>> import streampca as sp
        >>> sp.StreamingPCA(1).partial_fit([[0, 0], [3, 4]]).partial_fit([6, 8]).mean_
        array([3., 4.])
        """
        fit = getattr(self, "_fit", None)
        if fit is None or self._differs_from(fit.pca_options):
            pca_options = self._create_pca_options()
        else:
            pca_options = fit.pca_options
        has_weight_column = isinstance(sample_weight, str)
        is_table = self._is_table(X, reset=fit is None, has_weight_column=has_weight_column)
        source = X
        if not has_weight_column:
            source = self._validate_input(X, reset=fit is None, allow_single_row=True)
        accumulator = self._get_accumulator(
            fit, mask=fit is None and self._masks_empty_columns(X, is_table)
        )
        # An accumulator does not plan a pass, so it cannot apply these options.
        needs_plan = has_weight_column or self.device or self.memory or self.client
        if fit is None:
            needs_plan = (
                needs_plan or self._has_column_selection or self.variable or self.csv_options
            )
        elif self.columns is not self._selection[0] or self.exclude is not self._selection[1]:
            self._check_selection()
        if is_table and not needs_plan:
            pca_options.check_feature_count(source.shape[1])
            accumulator.update(source, sample_weight)
            if fit and accumulator is fit.accumulator:
                fit.pca_options, fit.attribute_values = pca_options, {}
                return self
        else:
            accumulator = self._add_source(accumulator.moments, source, sample_weight, pca_options)
        new_fit = RunningFit(accumulator, pca_options)
        if fit is None:
            return self._set_new_fit(new_fit, accumulator.features, X, is_table)
        self._fit, self._fitted_with = new_fit, _get_state_parameters(self)
        return self

    def _get_accumulator(self, fit: RunningFit | None, mask: bool) -> Accumulator:
        if fit and _get_state_parameters(self) == self._fitted_with:
            return fit.accumulator
        if validate_solver(self.solver) not in ("auto", "scatter"):
            raise StreamPCAError(
                f'solver="{self.solver}" reads all rows several times, so it does not apply to '
                'partial_fit. Pass solver="scatter", or call fit.'
            )
        settings = replace(self._create_settings(), mask=mask)
        moments = fit.accumulator.moments if fit else Moments(settings=settings)
        return Accumulator.from_moments(moments.with_settings(settings, "This StreamingPCA"))

    def _add_source(
        self, moments: Moments, source: Any, weights: Any, pca_options: PCAOptions
    ) -> Accumulator:
        options = self._create_fit_options(source, weights, is_first_fit=not moments.n_features)
        check_variable_applies(options, source)
        features = moments.features if moments.n_features else None
        job = open_job(
            source,
            options,
            replace(
                moments.settings,
                absent=self.absent,
                variable=self.variable,
                allow_duplicate_times=self.allow_duplicate_times,
            ),
            features,
            forbid_extra_columns=True,
        )
        pca_options.check_feature_count(job.features.count)
        return Accumulator.from_moments(extend_moments(moments, job, options))

    def _is_table(self, X: Any, *, reset: bool, has_weight_column: bool = False) -> bool:
        """Return whether scikit-learn's validation applies. It does not to labeled arrays."""
        if type(X) is np.ndarray:
            return self.sample_dims is None
        if is_frame(X):
            # Columns that are selected by name may lie among others that are not numbers.
            is_selected = has_weight_column or self._has_column_selection
            if (is_selected or (not reset and self._has_named_features)) and not is_plain_frame(X):
                return False
        return self.sample_dims is None and is_in_memory(X) and not hasattr(X, "dims")

    def _masks_empty_columns(self, X: Any, is_table: bool) -> bool:
        """scikit-learn refuses a column of NaN, but has no meaning for masks or grids."""
        is_matrix = is_table and getattr(X, "ndim", 2) <= 2
        return (
            self.missing != "error" or not is_matrix or (type(X) is not np.ndarray and has_mask(X))
        )

    def _check_selection(self) -> None:
        for name, fitted in zip(("columns", "exclude"), self._selection, strict=True):
            if not np.array_equal(getattr(self, name), fitted):
                raise StreamPCAError(
                    f"{name} has changed since the first rows were added. Restore it, or call fit."
                )

    def _get_apply_keywords(self, X: Any) -> dict[str, Any]:
        """Return the options for applying the model, with those that were set after the fit."""
        keywords, settings = self._get_pass_keywords(), self._fit.state.settings
        if self.missing != settings.missing:
            keywords["missing"] = self.missing
        if not is_in_memory(X):
            current = self._create_settings()
            for name in "variable", "sample_dims", "csv_options":
                if getattr(current, name) != getattr(settings, name):
                    keywords[name] = getattr(current, name)
        return keywords

    def _validate_input(self, X: Any, *, reset: bool, allow_single_row: bool = False) -> Any:
        """Apply scikit-learn's validation to in-memory input. The kernels check for NaN."""
        if not self._is_table(X, reset=reset):
            return X
        if type(X) is not np.ndarray and has_mask(X):
            X = to_real_array(X, "X")  # scikit-learn would read the masked values as data.
        if allow_single_row and not hasattr(X, "to_frame") and np.ndim(X) == 1:
            X = (X if is_on_device(X) else np.asanyarray(X))[np.newaxis]
        is_numeric_matrix = (
            type(X) is np.ndarray and X.ndim == 2 and X.size > 0 and is_real_dtype(X.dtype)
        )
        if not reset and not (is_numeric_matrix and X.shape[1] == self._unchecked_feature_count):
            if not is_numeric_matrix and not is_frame(X):
                X = self._check_array(X)
            validate_data(self, X, reset=False, skip_check_array=True)
        is_selected = not is_numeric_matrix and self._has_column_selection and is_frame(X)
        return X if is_numeric_matrix or is_selected else self._check_array(X)

    def _check_array(self, X: Any) -> Any:
        if isinstance(X, np.ma.MaskedArray) or is_on_device(X):
            return X
        # scikit-learn would copy any other dtype to float64.
        keeps_dtype = isinstance(X, np.ndarray) and is_bfloat16(X.dtype)
        try:
            table = check_array(
                X,
                accept_sparse="csr",
                dtype=None if keeps_dtype else _REAL_DTYPES,
                ensure_all_finite=False,
                allow_nd=True,
                estimator=self,
            )
        except (TypeError, ValueError) as error:
            if is_frame(X):
                error.add_note("Every column is used. To select some, set columns= or exclude=.")
            raise
        return table if table.ndim == 2 else table.reshape(len(table), math.prod(table.shape[1:]))

    def _set_new_fit(self, fit: RunningFit, features: Features, X: Any, is_table: bool) -> Self:
        self.__dict__.pop("feature_names_in_", None)
        if is_table and hasattr(X, "columns"):
            validate_data(self, X, reset=True, skip_check_array=True)
        elif features.names is not None and not self._has_column_selection:
            self.feature_names_in_ = np.array(features.names, object)
        counts_all_columns = self._has_column_selection or is_table
        self.n_features_in_ = features.source_column_count if counts_all_columns else features.count
        self._fit, self._fitted_with = fit, _get_state_parameters(self)
        self._selection: tuple[Any, Any] = self.columns, self.exclude
        self._has_named_features: bool = features.names is not None
        # NumPy arrays with this many columns skip scikit-learn's slower checks.
        self._unchecked_feature_count = (
            None if hasattr(self, "feature_names_in_") else self.n_features_in_
        )
        return self

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_fit")
