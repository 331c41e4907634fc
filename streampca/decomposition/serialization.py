"""Conversion between public objects and the contents of a state file."""

from dataclasses import replace
from typing import Any

from streampca.array_types import Array
from streampca.decomposition.feature_weights import FeatureWeights
from streampca.decomposition.model import ARRAY_FIELDS, Decomposition
from streampca.decomposition.pca_options import PCAOptions
from streampca.errors import StreamPCAError
from streampca.persistence.state_file import StateFile
from streampca.stats.accumulator import Accumulator
from streampca.stats.moments import Moments

Savable = Moments | Accumulator | Decomposition

_SCALAR_FIELDS = ("total_variance", "dropped_variance", "solver", "passes")


def get_state(value: Savable) -> Moments:
    """Return the moments of ``value``. From a wide-data solver, they have only the diagonal."""
    if isinstance(value, Decomposition):
        return value.state
    return value if isinstance(value, Moments) else value.moments


def get_moments(value: Savable, label: str = "This model") -> Moments:
    if isinstance(value, Decomposition) and value.moments is None:
        if value.solver == "scatter":
            raise StreamPCAError(f"{label} has dropped its moments. Use the original, or refit it.")
        raise StreamPCAError(
            f'{label} was made by solver="{value.solver}", which stores no moments. Refit it '
            'with solver="scatter".'
        )
    return get_state(value)


def get_pca_options(value: Savable | None) -> PCAOptions | None:
    """Return the saved solving options: those of a model, or of the moments of a part."""
    pca_options = getattr(value, "pca_options", None)
    return pca_options if isinstance(pca_options, PCAOptions) else None


def get_model[Model: Decomposition](
    value: Moments | Accumulator | Model, label: str = "This state"
) -> Model:
    if not isinstance(value, Decomposition):
        raise StreamPCAError(
            f"{label} holds moments, not a model. Compute a model from it with pca(), or run: "
            "streampca fit STATE -k N -o MODEL"
        )
    return value


def to_state_file(value: Savable) -> StateFile:
    if isinstance(value, Moments):
        pca_options = get_pca_options(value)
        return StateFile("moments", value, *_encode_pca_options(pca_options) if pca_options else ())
    if isinstance(value, Accumulator):
        return StateFile("accumulator", value.moments)
    if not isinstance(value, Decomposition):
        raise TypeError(
            f"value must be Moments, an Accumulator or a model, not {type(value).__name__}. "
            "The path comes second. For a StreamingPCA, pass its model_ attribute."
        )
    details, arrays = _encode_pca_options(value.pca_options)
    arrays = {
        name: array for name in ARRAY_FIELDS if (array := getattr(value, name)) is not None
    } | arrays
    details |= {name: getattr(value, name) for name in _SCALAR_FIELDS}
    return StateFile("model", value.state, details, arrays)


def _encode_pca_options(pca_options: PCAOptions) -> tuple[dict[str, Any], dict[str, Array]]:
    values, arrays = dict(vars(pca_options)), {}
    if isinstance(weights := pca_options.feature_weights, FeatureWeights):
        arrays["given_weights"] = weights.values
        values["feature_weights"] = {"dims": weights.dims, "labels": weights.labels}
    return {"recipe": values}, arrays


def from_state_file(state: StateFile, label: str) -> Savable:
    if state.kind == "moments":
        if "recipe" not in state.details:
            return state.moments
        return replace(state.moments, pca_options=_decode_pca_options(state))
    if state.kind == "accumulator":
        return Accumulator.from_moments(state.moments)
    if state.kind != "model":
        raise StreamPCAError(
            f"{label} has kind={state.kind!r}: it records the progress of a job, and contains no "
            "statistics. Pass saved moments or a saved model."
        )
    fields: dict[str, Any] = {name: state.arrays.get(name) for name in ARRAY_FIELDS}
    fields |= {name: state.details[name] for name in _SCALAR_FIELDS}
    return Decomposition(state.moments, _decode_pca_options(state), **fields)


def _decode_pca_options(state: StateFile) -> PCAOptions:
    pca_options = dict(state.details["recipe"])
    if isinstance(weights := pca_options["feature_weights"], dict):
        unlabeled = FeatureWeights.from_array(state.arrays["given_weights"])
        labels = tuple(axis and tuple(axis) for axis in weights["labels"])
        dims = weights["dims"] and tuple(weights["dims"])
        pca_options["feature_weights"] = replace(unlabeled, dims=dims, labels=labels)
    return PCAOptions(**pca_options)
