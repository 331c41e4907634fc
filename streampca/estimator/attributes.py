"""The estimator's fitted attributes, which the user may assign or modify in place."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.exceptions import NotFittedError

from streampca.api.model import PCAModel
from streampca.api.running_fit import RunningFit
from streampca.array_types import FloatArray
from streampca.batches.validation import to_real_array
from streampca.errors import StreamPCAError

# The attributes that determine the scores, and the model's name for each.
_MODEL_FIELDS = {"components_": "components", "explained_variance_": "variances", "mean_": "mean"}


def get_fit(estimator: Any) -> RunningFit:
    if (fit := getattr(estimator, "_fit", None)) is None:
        raise NotFittedError("This StreamingPCA is not fitted yet. Call fit or partial_fit.")
    assert isinstance(fit, RunningFit)
    return fit


class FittedAttribute:
    """A value that is computed on first access, and then belongs to the user until the next fit."""

    def __init__(self, read: Callable[[RunningFit], Any], doc: str) -> None:
        self._read, self.__doc__ = read, doc

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, estimator: Any, owner: type | None = None) -> Any:
        if estimator is None:
            return self
        fit = get_fit(estimator)
        if self._name in fit.attribute_values:
            return fit.attribute_values[self._name]
        if isinstance(value := self._read(fit), np.ndarray):
            value = fit.attribute_values[self._name] = value.copy()
        return value

    def __set__(self, estimator: Any, value: Any) -> None:
        get_fit(estimator).attribute_values[self._name] = value


def get_edited_model(fit: RunningFit) -> PCAModel:
    """Return the fitted model, with the user's changes to the attributes that define it."""
    model, values = fit.model, fit.attribute_values
    edits = {
        field: _parse_attribute(name, values[name], model)
        for name, field in _MODEL_FIELDS.items()
        if name in values and not _is_unchanged(values[name], getattr(model, field))
    }
    if not edits:
        return model
    components = edits.get("components", model.components)
    variances = edits.get("variances", model.variances)[: len(components)]
    if len(variances) < len(components):
        raise StreamPCAError(
            f"components_ has {len(components)} rows, but explained_variance_ has "
            f"{len(variances)} values. Assign one variance for each component."
        )
    if "mean" in edits:
        # The scatter matrix is about the fitted mean, so it must not be continued from another.
        model = model.drop_moments()
        origin, offset = np.nan_to_num(edits["mean"]), np.zeros(model.n_features)
        scatter_state = replace(model.state.scatter_state, origin=origin, offset=offset)
        model = replace(
            model,
            state=replace(model.state, scatter_state=scatter_state),
            pca_options=replace(model.pca_options, center=True),
        )
    dropped_variance = model.dropped_variance + float(model.variances[len(components) :].sum())
    return replace(
        model, components=components, variances=variances, dropped_variance=dropped_variance
    )


def _is_unchanged(value: Any, fitted: FloatArray) -> bool:
    """Comparing bytes is faster than `np.array_equal` for small arrays, and matches NaN."""
    is_same_shape = isinstance(value, np.ndarray) and value.shape == fitted.shape
    return is_same_shape and value.tobytes() == fitted.tobytes()


def _parse_attribute(name: str, value: Any, model: PCAModel) -> FloatArray:
    array, feature_count = to_real_array(value, name).astype(np.float64), model.n_features
    if name == "explained_variance_":
        expected = "shape (k,) and finite, non-negative values"
        is_valid = array.ndim == 1 and bool(((array >= 0) & (array < np.inf)).all())
    else:
        ndim, shape = (
            (1, f"({feature_count},)") if name == "mean_" else (2, f"(k, {feature_count})")
        )
        expected = f"shape {shape} and finite values"
        is_valid = array.ndim == ndim and array.size > 0 and array.shape[-1] == feature_count
        is_valid = is_valid and bool((np.isfinite(array) | model.masked).all())
    if not is_valid:
        raise StreamPCAError(f"{name} must have {expected}. It has shape {array.shape}.")
    return array
