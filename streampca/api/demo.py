"""A Zarr store whose principal components are known exactly, for ``streampca demo``."""

from typing import NamedTuple

import numpy as np
import zarr
from numpy.typing import ArrayLike

from streampca.array_types import FloatArray
from streampca.decomposition.model import Decomposition

_CHUNK_COUNT, _CHUNK_ROWS, _FEATURE_COUNT = 256, 4096, 64
STORE_BYTES = _CHUNK_COUNT * _CHUNK_ROWS * _FEATURE_COUNT * 8
OFFSET = 1e9


class ExactSolution(NamedTuple):
    variances: FloatArray
    components: FloatArray

    def compute_errors(self, model: Decomposition) -> tuple[float, float]:
        """Return the maximum relative variance error and the maximum absolute component error."""
        variances, components = (array[: model.n_components] for array in self)
        signs = np.sign(np.sum(model.components * components, axis=1, keepdims=True))
        variance_error = np.abs(model.variances / variances - 1).max()
        return variance_error, np.abs(model.components * signs - components).max()


def _create_hadamard_submatrix(rows: ArrayLike, columns: ArrayLike) -> FloatArray:
    shared_bits = np.bitwise_and.outer(np.asarray(rows), np.asarray(columns))
    signs: FloatArray = 1.0 - 2 * (np.bitwise_count(shared_bits) & 1)
    return signs


def write_demo_store(path: str) -> ExactSolution:
    """Write the store to ``path``, and return its variances and components.

    Columns of a Hadamard matrix are orthogonal, so scores made of them are exactly uncorrelated.
    Every value is a small multiple of 1/8, which float64 represents exactly after adding `OFFSET`.
    """
    rng, features = np.random.default_rng(0), np.arange(_FEATURE_COUNT)
    stds = np.ceil(200 * 0.75**features)
    components = _create_hadamard_submatrix(features, rng.permutation(_FEATURE_COUNT))
    components /= np.sqrt(_FEATURE_COUNT)
    score_columns = 1 + rng.permutation(_CHUNK_ROWS - 1)[:_FEATURE_COUNT]
    scores = _create_hadamard_submatrix(np.arange(_CHUNK_ROWS), score_columns) * stds
    array = zarr.create_array(
        path,
        shape=(_CHUNK_COUNT * _CHUNK_ROWS, _FEATURE_COUNT),
        chunks=(_CHUNK_ROWS, _FEATURE_COUNT),
        dtype="f8",
        compressors=None,
    )
    for start in range(0, array.shape[0], _CHUNK_ROWS):
        chunk_scores = rng.permutation(scores) * rng.choice([-1.0, 1.0], _FEATURE_COUNT)
        array[start : start + _CHUNK_ROWS] = chunk_scores @ components + OFFSET
    return ExactSolution(stds**2, components)
