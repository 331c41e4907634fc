"""Segments: the states of parts of the rows, so that one part can be read again without the rest.

Recent segments are small and old ones large, as in a log-structured merge tree.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from streampca.schema.manifest import SourceManifest
from streampca.schema.row_set import RowSet
from streampca.stats.merge_tree import merge_sequence
from streampca.stats.scatter.missing_values import merge_with_missing_values
from streampca.stats.scatter.state import ScatterState
from streampca.stats.settings import Settings

_MAX_SEGMENTS, MAX_SEGMENT_BYTES = 16, 2**26
# Segments that together hold less than this fraction of the rows are not worth a second matrix.
MIN_SEGMENT_FRACTION = 1 / 64
# Relative to σᵢσⱼ, and far above the rounding error of a pass in each precision.
_TOLERANCES = {"double": 1e-12, "single": 1e-4}


@dataclass(frozen=True, eq=False, repr=False)
class Segment:
    """The state of ``rows``, by location. ``row_count`` includes dropped and in-memory rows."""

    state: ScatterState
    rows: Mapping[str, RowSet]
    row_count: int

    @property
    def has_memory_rows(self) -> bool:
        return self.row_count != sum(rows.count for rows in self.rows.values())

    def merge(self, other: Segment) -> Segment:
        rows = dict(self.rows)
        for location, other_rows in other.rows.items():
            rows[location] = rows[location] | other_rows if location in rows else other_rows
        state = merge_with_missing_values(self.state, other.state)
        return Segment(state, rows, self.row_count + other.row_count)


def estimate_segment_bytes(feature_count: int, settings: Settings) -> int:
    # At worst, imputation adds an indicator column for each column.
    return 8 * max(1, feature_count) ** 2 * (4 if settings.missing == "mean" else 1)


def get_max_segments(
    feature_count: int, settings: Settings, max_bytes: int = MAX_SEGMENT_BYTES
) -> int:
    if settings.is_order_dependent:
        return 1
    fitting_count = max_bytes // estimate_segment_bytes(feature_count, settings)
    return max(1, min(_MAX_SEGMENTS, fitting_count))


def merge_segment_states(segments: Iterable[Segment]) -> ScatterState:
    return merge_sequence([segment.state for segment in segments], merge_with_missing_values)


def compact_segments(
    segments: Iterable[Segment], manifest: SourceManifest, max_count: int
) -> tuple[Segment, ...]:
    """Merge neighbors until none are smaller than the rows after them, or than ``max_count`` needs.

    A single segment is the whole state, and is returned as no segments.
    """
    entry_indices = {entry.location: index for index, entry in enumerate(manifest)}

    def get_recency(segment: Segment) -> tuple[int, int]:
        location = max(segment.rows, key=entry_indices.__getitem__, default=None)
        return (
            (-1, 0) if location is None else (entry_indices[location], segment.rows[location].stop)
        )

    ordered = sorted(segments, key=get_recency)
    # Rows from memory would keep the rows merged with them from being read again.
    is_readable = [not segment.has_memory_rows for segment in ordered]
    while len(ordered) > 1:
        costs = _compute_merge_costs([segment.row_count for segment in ordered])
        costs[np.diff(is_readable)] = np.inf
        index = int(costs.argmin())
        if costs[index] > 1 and len(ordered) <= max_count:
            break
        ordered[index] = ordered[index].merge(ordered.pop(index + 1))
        is_readable[index] &= is_readable.pop(index + 1)
    if len(ordered) < 2:
        return ()
    return tuple(replace(segment, state=segment.state.to_host()) for segment in ordered)


def _compute_merge_costs(row_counts: Sequence[int]) -> np.ndarray:
    """The size of each pair of neighbors, relative to the rows that are more recent."""
    counts = np.array(row_counts, np.float64)
    newer_counts = counts.sum() - counts.cumsum()[1:]
    floor = max(1.0, MIN_SEGMENT_FRACTION * counts.sum())
    return np.asarray((counts[:-1] + counts[1:]) / np.maximum(newer_counts, floor))


def are_states_close(left: ScatterState, right: ScatterState, settings: Settings) -> bool:
    """Whether two passes over the same rows could have given these states."""
    tolerance = _TOLERANCES[settings.precision]
    if left.count != right.count or (left.masked != right.masked).any():
        return False
    if abs(left.weight - right.weight) > 1e-12 * left.weight:
        return False
    scale = np.sqrt(np.maximum(left.diagonal, right.diagonal).clip(0))
    mean_error = np.abs((left.origin - right.origin) + (left.offset - right.offset))
    max_mean_error = tolerance * scale / np.sqrt(left.weight or 1) + np.spacing(np.abs(left.origin))
    rows = zip(left.scatter_lower, right.scatter_lower, scale, strict=True)
    # Row by row, so that no third matrix is allocated.
    return bool((mean_error <= max_mean_error).all()) and all(
        (np.abs(own[:stop] - other[:stop]) <= tolerance * factor * scale[:stop]).all()
        for stop, (own, other, factor) in enumerate(rows, 1)
    )
