"""The labels of an array that an option gives for the features, and how to find them."""

from collections.abc import Callable
from typing import Any

import numpy as np

from streampca.array_types import Array, IndexArray
from streampca.errors import StreamPCAError
from streampca.formatting import format_list

type Labels = tuple[Any, ...]
# More than the rounding error of a longitude in float32, in degrees.
_LONGITUDE_TOLERANCE = 1e-4


def get_labels(array: Any) -> tuple[tuple[str, ...] | None, tuple[Labels | None, ...]]:
    """The dimensions of a DataArray, and the labels of each axis of a DataArray or a Series."""
    dims = getattr(array, "dims", None)
    indexes = [array.indexes.get(dim) for dim in dims or ()]
    if hasattr(array, "iloc") and array.ndim == 1 and array.index.dtype.kind == "O":
        indexes = [array.index]
    labels = tuple(None if index is None else _to_labels(index) for index in indexes)
    return dims and tuple(map(str, dims)), labels


def _to_labels(index: Any) -> Labels:
    """Convert to numbers or strings. Times become integers, as in a `Coordinate`."""
    values = np.asarray(index)
    values = values.astype(np.int64) if values.dtype.kind in "Mm" else values
    return tuple((values if values.dtype.kind in "biuf" else values.astype(str)).tolist())


def wrap_longitudes(degrees: Any) -> Array:
    """``degrees`` modulo 360, with a value that is 0 up to rounding left near 0."""
    shifted = np.asarray(degrees, np.float64) + _LONGITUDE_TOLERANCE
    return np.asarray(shifted % 360 - _LONGITUDE_TOLERANCE)


def find_label_indices(
    required: Labels, labels: Labels, option: str, *, is_longitude: bool = False
) -> IndexArray:
    # One side may store in float32 a label that the other stores in float64.
    key_functions: list[Callable[[Any], Any]] = [lambda label: label, _get_float32_key]
    for get_key in key_functions:
        indices = {get_key(label): index for index, label in enumerate(labels)}
        if not (missing := [label for label in required if get_key(label) not in indices]):
            return np.array([indices[get_key(label)] for label in required], np.intp)
    if is_longitude and not isinstance(labels[0], str):
        expected, actual = wrap_longitudes(required), wrap_longitudes(labels)
        order = np.argsort(actual)
        nearest = order[actual[order].searchsorted(expected - _LONGITUDE_TOLERANCE) % len(order)]
        if (np.abs(actual[nearest] - expected) <= _LONGITUDE_TOLERANCE).all():
            return np.asarray(nearest, np.intp)
    raise StreamPCAError(
        f"{option} has labels, but none for {format_list(missing)}. "
        "Add the missing labels, or pass an unlabeled array."
    )


def _get_float32_key(label: Any) -> Any:
    return float(np.float32(label)) if isinstance(label, float) else label
