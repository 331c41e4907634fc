"""The rows at the end of a growing array that an update waits for."""

from collections.abc import Callable

from streampca.options import AbsentPolicy
from streampca.schema.row_set import RowSet
from streampca.sources.arrays.chunk_grid import ChunkIndex
from streampca.sources.arrays.fill_rule import FillRule, FillRun
from streampca.sources.arrays.fill_runs import SlabGrid

# A writer has at most about this many chunks in flight.
_MAX_CHUNKS_IN_FLIGHT = 64


def find_pending_start(
    rule: FillRule,
    rows: RowSet,
    columns: list[ChunkIndex],
    absent: AbsentPolicy,
    has_nan_fill: bool,
) -> tuple[int, bool]:
    """The first of ``rows`` that may be unwritten, and whether a trailing suspect is data."""
    grid = rule.grid
    first_slab = rows.start // grid.rows_per_slab
    stop = grid.find_run_start(grid.slab_count, grid.columns, first_slab)
    pending, has_accepted = grid.slab_count, False

    def is_data(suspect: FillRun) -> bool:
        # Under absent="skip" a suspect would be excluded for good, although it may yet be written.
        return absent != "skip" and rule.is_data(suspect)

    if stop < grid.slab_count:
        last_chunk_row = grid.chunk_rows.find_chunk(grid.slab_count - 1)
        # Waiting for a chunk row that has no chunk yet spares each poll the search for evidence.
        is_stored = any(grid.read_fill_slabs(last_chunk_row, c) is not None for c in grid.columns)
        has_accepted = (
            is_stored
            and not has_nan_fill
            and is_data(rule.create_run(rule.find_written_stop(), grid.slab_count, None))
        )
        pending = pending if has_accepted else stop
    if stop > first_slab and len(grid.columns) > 1:
        # The chunks of a chunk row are written separately.
        chunk_row = grid.chunk_rows.find_chunk(stop - 1)
        for column in columns:
            is_fill = grid.read_fill_slabs(chunk_row, column)
            if is_fill is None:
                if absent == "fill" or (
                    has_nan_fill and not _follows_data(grid, chunk_row, column)
                ):
                    continue
            elif (
                rule.is_constant_block(is_fill)
                or not is_fill[stop - 1 - grid.get_slabs(chunk_row)[0]]
            ):
                continue
            suspect = rule.create_run(grid.find_run_start(stop, [column]), grid.slab_count, column)
            if is_data(suspect):
                has_accepted = True
            else:
                pending = min(pending, suspect.start)
    return max(rows.start, pending * grid.rows_per_slab), has_accepted and not has_nan_fill


def _follows_data(grid: SlabGrid, chunk_row: int, column: ChunkIndex) -> bool:
    """False for a column block that is never stored, such as land in an ocean field."""
    return chunk_row > 0 and grid.read_fill_slabs(chunk_row - 1, column) is not None


def has_recent_suspect(
    grid: SlabGrid,
    rows: RowSet,
    columns: list[ChunkIndex],
    is_stored: Callable[[ChunkIndex], bool] | None,
) -> bool:
    """Whether an append in progress may have written later ``rows`` before earlier ones."""
    first_slab = rows.start // grid.rows_per_slab
    first, stop = (
        grid.chunk_rows.find_chunk(first_slab),
        grid.chunk_rows.count_chunks(-(-rows.stop // grid.rows_per_slab)),
    )
    if position := first_slab - grid.get_slabs(first)[0]:
        for column in columns:
            if (is_fill := grid.read_fill_slabs(first, column)) is None or is_fill[position]:
                return True
    # `find_pending_start` has examined the last chunk row.
    recent = range(first, stop - 1)[-1 - _MAX_CHUNKS_IN_FLIGHT // len(columns) :]
    chunks = (grid.get_box(chunk_row, column)[0] for chunk_row in recent for column in columns)
    return (
        is_stored is not None
        and grid.metadata.chunks is not None
        and not all(map(is_stored, chunks))
    )
