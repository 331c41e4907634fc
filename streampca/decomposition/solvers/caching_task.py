"""The first pass of a wide-data solver, which also fills a `RowCache`."""

from collections.abc import Iterator
from dataclasses import dataclass

from streampca.array_types import Array, FloatArray
from streampca.batches.validation import compute_square_bound
from streampca.decomposition.solvers.row_cache import RowCache
from streampca.errors import MAX_ABS_VALUE
from streampca.execution.reader import PartitionReader, RowBatch
from streampca.execution.tasks.accumulate import AccumulateTask, iterate_weighted_rows
from streampca.stats.merge_tree import MergeTree
from streampca.stats.scatter.dense import compute_block_state
from streampca.stats.scatter.state import ScatterState
from streampca.stats.statistic import UpdateContext

_MAX_BLOCK_ROWS = 2048


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class CachingTask(AccumulateTask[ScatterState]):
    """Computes the diagonal state. Its executor must share memory with the driver.

    A batch of wide rows is so short that centering it costs several times as much as its sums.
    Valid dense rows are therefore reduced from the cache, in blocks that span many batches.
    """

    cache: RowCache
    # Whether the missing-value policy is "error", so that a finite batch is a complete state.
    allows_deferral: bool

    def run_partition(self, reader: PartitionReader, /) -> ScatterState:
        dense, deferred = self.cache.dense, list[slice]()

        def iterate_other_batches() -> Iterator[RowBatch]:
            for batch in reader:
                rows = self.cache.add_batch(batch)
                if rows is None or dense is None or not self._is_deferrable(dense[rows]):
                    yield batch
                elif (
                    deferred
                    and deferred[-1].stop == rows.start
                    and rows.stop - deferred[-1].start <= _MAX_BLOCK_ROWS
                ):
                    deferred[-1] = slice(deferred[-1].start, rows.stop)
                else:
                    deferred.append(rows)
                del batch

        context = UpdateContext(reader.block_rows, reader.check_cancelled)
        empty, tree = self.statistic.create_state(self.feature_count), MergeTree(self.merge_results)
        batches = iterate_weighted_rows(iterate_other_batches())
        tree.push(self.statistic.update_state(empty, batches, context))
        for rows in deferred:
            assert dense is not None
            weights = _omit_unit_weights(self.cache.weights[rows])
            tree.push(
                compute_block_state(
                    dense[rows], weights, False, reader.check_cancelled, diagonal=True
                )
            )
        return tree.get_total() or empty

    def _is_deferrable(self, values: Array) -> bool:
        """An invalid value must be reported while the reader can still locate its batch."""
        return self.allows_deferral and compute_square_bound(values) <= MAX_ABS_VALUE**2


def _omit_unit_weights(weights: FloatArray) -> FloatArray | None:
    return None if (weights == 1).all() else weights
