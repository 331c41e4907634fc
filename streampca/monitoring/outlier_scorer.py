"""The per-batch step of outlier detection: rows in, structured records of outliers out."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from streampca.array_types import Array, BoolArray, FloatArray, IndexArray
from streampca.batches.sparse import is_sparse, to_dense
from streampca.monitoring.distances import ERROR, MAHALANOBIS, T2, Distances
from streampca.monitoring.limits import ControlLimits
from streampca.stats.rounding import get_dtype_roundoff

CAUSES = (*ControlLimits._fields, "constant")
_MAX_CONTRIBUTIONS = 3
RECORD_DTYPE = np.dtype(
    [
        ("input_index", np.intp),
        ("row", np.int64),
        ("statistics", float, 3),
        ("causes", bool, len(CAUSES)),
        ("severity", float),
        ("columns", np.intp, _MAX_CONTRIBUTIONS),
        ("deviations", float, _MAX_CONTRIBUTIONS),
    ]
)


class ScoringResult(NamedTuple):
    """Row counts, and arrays of `RECORD_DTYPE` with one element per outlier."""

    read_count: int
    scored_count: int
    records: list[Array]


@dataclass(frozen=True, eq=False, repr=False)
class OutlierScorer:
    """The reducer for `scan_job` that finds the rows whose statistics exceed ``limits``."""

    distances: Distances
    limits: FloatArray
    # The fraction of each column's fitted weight that was not imputed.
    observed_fraction: FloatArray

    def reduce_batch(self, rows: Any, row_indices: IndexArray, input_index: int) -> ScoringResult:
        rows = rows if is_sparse(rows) else to_dense(rows)
        read_count, scored_count, records = len(row_indices), 0, []
        if (statistics := self.distances.compute_fused_statistics(rows)) is not None:
            # Only the candidates need their centered values.
            columns = self.distances.constant_columns
            is_candidate = (rows[:, columns] != self.distances.centering.origin[columns]).any(
                axis=1
            )
            for values, limit in zip(statistics.T, self.limits, strict=True):
                is_candidate |= values > limit
            scored_count = int(np.count_nonzero(~(is_candidate | np.isnan(statistics[:, ERROR]))))
            rows, row_indices = rows[is_candidate], row_indices[is_candidate]
        for row_range, tile in self.distances.iterate_centered_tiles(rows):
            statistics = self.distances.compute_statistics(tile)
            is_changed = self._find_changed_constants(tile, rows.dtype)
            if self.distances.centering.missing == "mean" or self.observed_fraction.min() < 1:
                self._correct_for_imputation(rows[row_range], tile, statistics)
            is_scored = ~np.isnan(statistics[:, ERROR])
            scored_count += int(is_scored.sum())
            is_outlier = is_scored & (
                (statistics > self.limits).any(axis=1) | is_changed.any(axis=1)
            )
            if is_outlier.any():
                tile_records = self._create_records(
                    tile[is_outlier], statistics[is_outlier], is_changed[is_outlier]
                )
                tile_records["input_index"] = input_index
                tile_records["row"] = row_indices[row_range][is_outlier]
                records.append(tile_records)
        return ScoringResult(read_count, scored_count, records)

    def merge_results(self, results: list[ScoringResult]) -> ScoringResult:
        return ScoringResult(
            sum(result.read_count for result in results),
            sum(result.scored_count for result in results),
            [records for result in results for records in result.records],
        )

    def _find_changed_constants(self, tile: FloatArray, dtype: np.dtype[Any]) -> BoolArray:
        columns = self.distances.constant_columns
        # The fitted value, rounded to the dtype of the new rows, is not a change.
        relative_tolerance = get_dtype_roundoff(dtype)
        tolerance = relative_tolerance * np.abs(self.distances.centering.origin[columns])
        is_changed: BoolArray = np.abs(tile[:, columns]) > tolerance
        return is_changed

    def _correct_for_imputation(self, rows: Any, tile: FloatArray, statistics: FloatArray) -> None:
        """Recompute ``statistics`` for rows that may exceed a limit only because of imputation.

        An imputed mean can violate the correlations that the observed values satisfy. A fit with
        imputed values also underestimates the variance, which ``observed_fraction`` corrects.
        """
        candidates = np.flatnonzero((statistics > self.limits).any(axis=1))
        missing_mask = np.isnan(to_dense(rows[candidates])) & ~self.distances.centering.masked
        for index, is_missing in zip(candidates, missing_mask, strict=True):
            if is_missing.any():
                self.distances.impute_row(tile[index], np.flatnonzero(is_missing))
        corrected = tile[candidates] * self.observed_fraction
        statistics[candidates] = self.distances.compute_statistics(corrected)

    def _create_records(
        self, tile: FloatArray, statistics: FloatArray, is_changed: BoolArray
    ) -> Array:
        records, contributions = np.zeros(len(tile), RECORD_DTYPE), np.zeros_like(tile)
        records["statistics"] = statistics
        records["causes"] = np.c_[statistics > self.limits, is_changed.any(axis=1)]
        with np.errstate(all="ignore"):
            error, t2, distance = np.nan_to_num(statistics / self.limits).T
            # The Mahalanobis distance is scale-invariant, so its contributions are preferred.
            uses_distance = (distance > 1) & (distance**2 > 0.99 * t2)
            dominant = np.where(uses_distance, MAHALANOBIS, np.where(error > t2, ERROR, T2))
            for statistic in np.unique(dominant).tolist():
                is_selected = dominant == statistic
                contributions[is_selected] = np.nan_to_num(
                    self.distances.compute_contributions(tile[is_selected], statistic)
                )
            severity = np.maximum.reduce([error, t2, distance**2])
        contributions[severity <= 1] = 0
        # A contribution below a third of the largest is treated as noise.
        contributions[contributions < contributions.max(axis=1, keepdims=True) / 3] = 0
        contributions[:, self.distances.constant_columns] = np.where(is_changed, np.inf, 0)
        records["severity"] = np.where(is_changed.any(axis=1), np.inf, severity)
        row_indices = np.arange(len(tile))
        for rank in range(_MAX_CONTRIBUTIONS):
            columns = contributions.argmax(axis=1)
            records["columns"][:, rank] = np.where(
                contributions[row_indices, columns] > 0, columns, -1
            )
            records["deviations"][:, rank] = tile[row_indices, columns]
            contributions[row_indices, columns] = 0
        return records
