"""The unit roundoff of the dtypes that a job reads."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from streampca.execution.planning.job import InputSlice, Job, JobInput
from streampca.sources.arrays.device import DeviceSource
from streampca.stats.moments import Moments
from streampca.stats.rounding import (
    Roundoff,
    get_array_roundoff,
    get_dtype_roundoff,
    get_table_roundoff,
    merge_roundoffs,
)


class RoundoffTracker:
    """The largest roundoff so far. Reading the stream of its ``job`` updates it."""

    def __init__(self, initial: Roundoff, job: Job) -> None:
        self._roundoff = initial
        for job_input in job.inputs:
            if job_input.rows:
                self._add_input(job_input)
        self.job = replace(job, stream=self._iterate_stream(job.stream)) if job.stream else job

    def annotate_moments(self, moments: Moments) -> Moments:
        return replace(moments, unit_roundoff=self._roundoff)

    def _iterate_stream(self, stream: Iterator[InputSlice]) -> Iterator[InputSlice]:
        for input_slice in stream:
            self._add_input(input_slice)
            yield input_slice
            del input_slice

    def _add_input(self, job_input: JobInput | InputSlice) -> None:
        source = job_input.source
        roundoff: Roundoff
        if isinstance(source, DeviceSource):
            roundoff = get_array_roundoff(source.table)
        elif (table := source.info.schema.table) is None:
            roundoff = get_dtype_roundoff(source.info.schema.dtype)
        else:
            roundoff = get_table_roundoff(table, job_input.columns)
        if job_input.preprocessing:  # It mixes the columns of a row.
            roundoff = float(np.max(roundoff))
        self._roundoff = merge_roundoffs(self._roundoff, roundoff)
