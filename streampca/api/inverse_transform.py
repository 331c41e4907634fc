"""Reconstructing rows from their scores."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from streampca.api.transform import get_score_dtype
from streampca.array_types import FloatArray
from streampca.batches.devices import copy_to_device, get_host_dtype, get_namespace, is_on_device
from streampca.batches.validation import check_values, to_batch, to_real_array
from streampca.decomposition.model import Decomposition
from streampca.errors import MAX_ABS_VALUE, InvalidValueError, StreamPCAError
from streampca.sources.discovery import is_dask_array


def reconstruct_rows(model: Decomposition, scores: Any) -> Any:
    """Map scores of shape (n, k) or (k,) to rows. A Dask array is mapped lazily."""
    is_lazy = is_dask_array(scores)
    if not is_lazy:
        scores = (to_batch if is_on_device(scores) else to_real_array)(scores, "scores")
    if scores.ndim not in (1, 2) or scores.shape[-1] != model.n_components:
        raise StreamPCAError(
            f"scores has shape {scores.shape}, but the model has {model.n_components} components. "
            f"Pass an array of shape (n, {model.n_components})."
        )
    # A column of weight zero does not contribute to the scores, and is reconstructed as its mean.
    matrix = model.components / np.where(model.factors, model.factors, np.inf)
    if model.pca_options.whiten:
        matrix *= np.sqrt(model.variances)[:, np.newaxis]
    dtype = get_score_dtype([get_host_dtype(scores)])
    reconstruct = _InverseProjection(matrix, model.projection.centering.offset, model.mean, dtype)
    if not is_lazy:
        return reconstruct(scores)
    scores = scores.rechunk({scores.ndim - 1: -1})
    chunks = (*scores.chunks[:-1], (model.n_features,))
    return scores.map_blocks(reconstruct, chunks=chunks, meta=np.empty((0,) * scores.ndim, dtype))


@dataclass(frozen=True, eq=False)
class _InverseProjection:
    matrix: FloatArray
    offset: FloatArray
    origin: FloatArray
    dtype: np.dtype[Any]

    def __call__(self, scores: Any) -> Any:
        xp = get_namespace(scores)
        scores = xp.astype(scores, xp.float64, copy=False)
        try:
            # NaN marks a row that ``transform`` dropped, and is propagated.
            if xp.any(xp.abs(scores) > MAX_ABS_VALUE):
                check_values(scores.reshape(-1, len(self.matrix)), allow_nan=True)
        except InvalidValueError as error:
            raise error.to_error("scores", error.row, error.column, None) from None
        rows = scores @ copy_to_device(self.matrix, scores)
        rows += copy_to_device(self.offset, scores)
        rows += copy_to_device(self.origin, scores)
        return xp.astype(rows, getattr(xp, self.dtype.name), copy=False)
