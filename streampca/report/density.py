"""A two-dimensional histogram of scores, in memory that is independent of the row count."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from streampca.api.model import PCAModel
from streampca.array_types import Array, FloatArray, IndexArray
from streampca.decomposition.projection import Projection
from streampca.errors import StreamPCAError
from streampca.execution.planning.applicability import check_variable_applies
from streampca.execution.planning.opening import open_aligned_job
from streampca.execution.tasks.scan import scan_job
from streampca.options import Options

# The histogram's half-width. By Chebyshev's inequality, it covers at least 92% of the fitted rows.
_HALF_WIDTH_SIGMAS = 5.0


@dataclass(frozen=True, eq=False, repr=False)
class _HistogramReducer:
    """A reducer whose result is ``bins``² bin counts, then the count of out-of-range rows."""

    projection: Projection
    half_widths: FloatArray
    bins: int

    def reduce_batch(self, rows: Any, row_indices: IndexArray, input_index: int) -> Array:
        self.projection(rows, scores := np.empty((len(row_indices), 2)))
        scores = scores[~np.isnan(scores[:, 0])]
        bin_indices = np.floor((scores / self.half_widths + 1) * (self.bins / 2))
        is_in_range = ((bin_indices >= 0) & (bin_indices < self.bins)).all(axis=1)
        flat_indices = np.where(
            is_in_range, bin_indices[:, 1] * self.bins + bin_indices[:, 0], self.bins**2
        )
        return np.bincount(flat_indices.astype(np.intp), minlength=self.bins**2 + 1)

    def merge_results(self, results: list[Array]) -> Array:
        return sum(results, np.zeros(self.bins**2 + 1, np.int64))


def compute_score_histogram(
    model: PCAModel, source: Any, components: list[int], bins: int | None, options: Options
) -> tuple[Array, FloatArray, int]:
    """Return the counts indexed by (y, x), each axis's half-width, and the out-of-range count."""
    if options.checkpoint is not None:
        raise StreamPCAError("checkpoint does not apply to a plot of the scores. Omit it.")
    check_variable_applies(options, source)
    job = open_aligned_job(source, options, model.state)
    projection = Projection(
        replace(model.projection.centering, missing=job.settings.missing),
        model.projection.matrix[:, components],
    )
    std = np.ones(2) if model.pca_options.whiten else np.sqrt(model.variances[components])
    bins = bins or int(np.clip(2 * (job.row_count or model.count) ** 0.4, 60, 240))
    reducer = _HistogramReducer(projection, _HALF_WIDTH_SIGMAS * np.where(std, std, 1.0), bins)
    counts = reducer.merge_results([])

    def add_counts(partial_counts: Array) -> None:
        counts[...] += partial_counts

    scan_job(job, reducer, options, add_counts, matrix_size=projection.matrix.size, row_bytes=1)
    return counts[:-1].reshape(bins, bins), reducer.half_widths, int(counts[-1])
