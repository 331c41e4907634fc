"""An array of feature weights, as a value that can be compared and saved."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from streampca.array_types import FloatArray
from streampca.batches.validation import to_real_array
from streampca.errors import StreamPCAError
from streampca.schema.features import Features
from streampca.schema.labels import Labels, find_label_indices, get_labels


@dataclass(frozen=True)
class FeatureWeights:
    """``buffer`` holds float64 values in C order.

    ``dims`` comes from a DataArray, and the ``labels`` of each axis from a DataArray or a Series.
    """

    buffer: bytes
    shape: tuple[int, ...]
    dims: tuple[str, ...] | None = None
    labels: tuple[Labels | None, ...] = ()

    @staticmethod
    def from_array(weights: Any) -> FeatureWeights:
        values = to_real_array(weights, "feature_weights").astype(np.float64)
        if (is_invalid := np.isinf(values) | (values < 0)).any():
            raise StreamPCAError(
                "feature_weights must not be negative or infinite, but contains "
                f"{values[is_invalid][0]:g}."
            )
        return FeatureWeights(values.tobytes(), values.shape, *get_labels(weights))

    @property
    def values(self) -> FloatArray:
        return np.frombuffer(self.buffer).reshape(self.shape)

    def align_to(self, features: Features) -> FloatArray:
        """Reorder the weights to match the labels of ``features``, and broadcast to its grid."""
        values, grid, names = self.values, features.grid, features.names
        labels = self.labels[0] if values.ndim == 1 and self.labels else None
        has_coordinate = grid and self.dims and grid.get_coordinate(self.dims[0])
        if labels and names and isinstance(labels[0], str) and not has_coordinate:
            return values[find_label_indices(names, labels, "feature_weights")]
        if grid is None:
            return values
        return grid.align_array(values, self.dims, self.labels, "feature_weights")
