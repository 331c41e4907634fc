"""Checking that a job's sources measure one quantity, and repeat no time step."""

from collections.abc import Iterator
from dataclasses import replace

from streampca.execution.planning.job import InputSlice, Job
from streampca.options import Options
from streampca.schema.quantity import Quantity
from streampca.schema.times import TimeSteps, check_distinct_times
from streampca.sources.base import SourceInfo


class _QuantityMerger:
    def __init__(self, quantity: Quantity, owner: str, options: Options) -> None:
        # To name a variable is to assert that it is the one that a model needs.
        self.quantity = replace(quantity, variable=None) if options.variable else quantity
        self._owner, self._labels = owner, {self.quantity: owner}

    def add_source(self, info: SourceInfo) -> None:
        if (quantity := info.schema.quantity) not in self._labels:
            for earlier, label in self._labels.items():
                earlier.merge(quantity, label, info.label)
            self._labels[quantity] = info.label
            self.quantity = self.quantity.merge(quantity, self._owner, info.label)


def check_agreement(job: Job, options: Options, owner: str, *, is_growing: bool) -> Job:
    """``job`` with the quantity of its sources, which must agree with that of ``owner``.

    If ``is_growing``, the last times may be unwritten, so the caller checks the rows that it read.
    """
    merger = _QuantityMerger(job.features.quantity, owner, options)
    for job_input in job.inputs:
        merger.add_source(job_input.source.info)
    if merger.quantity != job.features.quantity:
        job = replace(job, features=replace(job.features, quantity=merger.quantity))
    if job.stream:
        return replace(job, stream=_check_stream(job, job.stream, merger))
    if not (is_growing or job.settings.allow_duplicate_times):
        parts = [
            (job_input.source.info.label, times.take(job_input.requested_rows))
            for job_input in job.inputs
            if (times := job_input.source.info.load_times())
        ]
        check_distinct_times(parts, merger.quantity.calendar)
    return job


def _check_stream(
    job: Job, stream: Iterator[InputSlice], merger: _QuantityMerger
) -> Iterator[InputSlice]:
    parts: list[tuple[str, TimeSteps]] = []
    is_checked = not job.settings.allow_duplicate_times
    for batch in stream:
        merger.add_source(info := batch.source.info)
        if is_checked and (times := info.load_times()):
            first_row = info.row_count - len(times.keys)
            parts.append((info.label, times.take(batch.rows.shift(-first_row))))
            job.stream_times.append(parts[-1][1])
        yield batch
    check_distinct_times(parts, merger.quantity.calendar)
