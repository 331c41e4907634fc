"""A minimal `PassTask`."""

import numpy as np

from streampca.execution.planning.budget import MemoryEstimate
from streampca.execution.planning.sizing import estimate_job_reader_bytes
from streampca.stats.statistic import PassCost


class RowSumTask:
    """Lists the sum of each row, in row order."""

    def run_partition(self, reader, /):
        return [batch.values.sum(axis=1, dtype=np.float64) for batch in reader]

    def merge_results(self, left, right, scratch, /):
        return left + right

    def estimate_bytes(self, job, block_rows, /):
        result_bytes = 8 * job.row_count
        return MemoryEstimate(estimate_job_reader_bytes(job), 0, result_bytes, result_bytes)

    def estimate_cost(self, job, /):
        return PassCost(flops_per_row=job.features.count)
