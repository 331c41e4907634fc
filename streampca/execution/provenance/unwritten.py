"""The rows that an update can count now, as opposed to those that a writer has yet to write."""

import time

from streampca.array_types import IndexArray
from streampca.execution.planning.job import JobInput
from streampca.options import AbsentPolicy
from streampca.schema.row_set import RowSet
from streampca.sources.base import Source
from streampca.sources.capabilities import ChunkedStorage, UnwrittenRowsError, implements
from streampca.stats.settings import Settings

__all__ = ["UnwrittenRowsError", "find_ready_stop"]

# An append publishes the new shape first. Its chunks are given this long to follow.
_APPEND_SECONDS = 0.8


def find_ready_stop(job_input: JobInput, settings: Settings) -> tuple[int, str]:
    """The end of the rows that can be counted now, and the reason why later ones cannot."""
    source, rows, weights = job_input.source, job_input.rows, job_input.weights
    stops = [(rows.stop, "")]
    is_committed = job_input.fill_data_columns is None
    if rows and not is_committed:
        if source.info.has_partial_last_row:
            reason = "have no line terminator yet, and may be partly written"
            stops.append((source.info.row_count - 1, reason))
        reason = "hold only the fill value, in some or all chunks, and may not be written yet"
        stops.append((_find_written_stop(source, rows, job_input.columns, settings.absent), reason))
    if rows and len(weights) == 1 and weights[0].source is not source:
        weight_source, columns, row_shift = weights[0]
        weight_rows = rows.shift(row_shift).clip(0, weight_source.info.row_count)
        stop = weight_rows.stop
        if not is_committed:
            stop = _find_written_stop(weight_source, weight_rows, columns, "error")
        stops.append((stop - row_shift, "have no weights yet"))
    elif rows and not weights and settings.weights:
        stops.append((0, "have no weights yet"))
    return min(stops, key=lambda stop_and_reason: stop_and_reason[0])


def _find_written_stop(
    source: Source, rows: RowSet, columns: IndexArray | None, absent: AbsentPolicy
) -> int:
    if source.info.fill_value is None or not rows or not implements(source, ChunkedStorage):
        return rows.stop
    stop = source.find_pending_start(rows, columns, absent)
    if (
        stop > rows.start
        and not source.is_size_stable()
        and (source.has_accepted_fill() or source.has_recent_suspect(rows.clip(0, stop), columns))
    ):
        time.sleep(_APPEND_SECONDS)
        stop = source.find_pending_start(rows, columns, absent)
    return min(stop, rows.stop)
