"""Computing any `Statistic` in one pass."""

import hashlib
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from streampca.batches.devices import is_asynchronous
from streampca.errors import StreamPCAError
from streampca.execution.checkpoint import describe_columns, open_checkpoint
from streampca.execution.executors.selection import open_executor
from streampca.execution.passes import PassState, run_pass
from streampca.execution.planning.budget import MemoryEstimate
from streampca.execution.planning.devices import get_device_rows
from streampca.execution.planning.job import Job
from streampca.execution.planning.sizing import estimate_job_reader_bytes
from streampca.execution.reader import PartitionReader, RowBatch
from streampca.options import Options
from streampca.schema.manifest import SourceManifest
from streampca.schema.row_set import RowSet
from streampca.stats.moments import Moments
from streampca.stats.statistic import (
    InputShape,
    PassCost,
    SerializedState,
    Statistic,
    UpdateContext,
    WeightedRows,
)

# Keeps a statistic's array names distinct from those that every state file has.
_ARRAY_PREFIX = "statistic_"
_MAX_REPR_LENGTH = 200


@dataclass(frozen=True, eq=False, repr=False)
class AccumulateTask[State]:
    """The `PassTask` of a statistic. The caller needs ``post_pass_bytes`` after the pass."""

    statistic: Statistic[State]
    feature_count: int
    post_pass_bytes: int = 0

    def run_partition(self, reader: PartitionReader, /) -> State:
        context = UpdateContext(reader.block_rows, reader.check_cancelled)
        empty = self.statistic.create_state(self.feature_count)
        return self.statistic.update_state(empty, iterate_weighted_rows(reader), context)

    def merge_results(self, left: State, right: State, scratch: State | None, /) -> State:
        return self.statistic.merge_states(left, right, scratch)

    def estimate_cost(self, job: Job, /) -> PassCost:
        return self.statistic.estimate_cost(get_input_shape(job))

    def estimate_bytes(self, job: Job, block_rows: int, /) -> MemoryEstimate:
        shape = get_input_shape(job)
        state, buffers, driver, device = self.statistic.estimate_bytes(shape, block_rows)
        # Selecting or dropping some rows of a batch copies the others.
        if job.settings.missing == "drop" or not all(_is_contiguous(i.rows) for i in job.inputs):
            batch_values = shape.max_batch_rows * shape.feature_count * shape.density
            buffers += int(batch_values * shape.itemsize)
        driver = 3 * state if driver is None else driver
        reader = estimate_job_reader_bytes(job)
        on_device = device and MemoryEstimate(0, device.buffers, device.state, device.driver or 0)
        return MemoryEstimate(
            reader, buffers, state, driver, self.post_pass_bytes, device=on_device
        )


def accumulate_statistic[State](job: Job, statistic: Statistic[State], options: Options) -> State:
    """The state of the job's rows, resumed from ``options.checkpoint`` if that exists."""
    if options.checkpoint is not None and type(statistic).__repr__ is object.__repr__:
        raise StreamPCAError(
            f"checkpoint= identifies a statistic by its repr, but {type(statistic).__name__} has "
            "the default one, which differs in every run. Make it a dataclass, or define __repr__."
        )
    parameters = {"statistic": _identify_statistic(statistic), "part": job.part and list(job.part)}
    parameters |= describe_columns(job.features)
    with open_checkpoint(job, options, "statistic", **parameters) as checkpoint:
        start = PassState[State](manifest=SourceManifest() if checkpoint else None)
        if checkpoint:
            checkpoint.check_settings(job.settings)
            job, manifest = checkpoint.resume_job(job)
        if checkpoint and (saved := checkpoint.saved):
            arrays = {key.removeprefix(_ARRAY_PREFIX): a for key, a in saved.arrays.items()}
            serialized = SerializedState(arrays, saved.details["metadata"])
            start = PassState(statistic.deserialize_state(serialized), manifest)

        def get_result(state: PassState[State]) -> State:
            result = state.result
            return statistic.create_state(job.features.count) if result is None else result

        def save(state: PassState[State]) -> None:
            assert checkpoint is not None
            assert state.manifest is not None
            arrays, metadata = statistic.serialize_state(get_result(state))
            checkpoint.save(
                Moments(settings=job.settings, manifest=state.manifest),
                {_ARRAY_PREFIX + key: array for key, array in arrays.items()},
                metadata=dict(metadata),
            )

        task = AccumulateTask(statistic, job.features.count)
        with open_executor(job, options) as executor:
            plan = executor.create_plan(job, task)
            return get_result(run_pass(plan, task, start, save=save if checkpoint else None))


def _identify_statistic(statistic: Statistic[Any]) -> str:
    """Its repr, in which NumPy neither abbreviates nor rounds. A long one ends in a digest."""
    with np.printoptions(threshold=sys.maxsize, floatmode="unique"):
        text = repr(statistic)
    if len(text) <= _MAX_REPR_LENGTH:
        return text
    return f"{text[:80]}... {hashlib.sha256(text.encode()).hexdigest()[:24]}"


def iterate_weighted_rows(batches: Iterable[RowBatch]) -> Iterator[WeightedRows]:
    for batch in batches:
        if batch.values is not None:
            origin = batch.position.label, batch.position.first_row
            yield WeightedRows(batch.values, batch.weights, origin)
        del batch


def get_input_shape(job: Job) -> InputShape:
    schemas = [job_input.source.info.schema for job_input in job.inputs]
    return InputShape(
        job.row_count,
        job.features.count,
        job.max_batch_rows,
        itemsize=8 if job.settings.preprocess else max(s.dtype.itemsize for s in schemas),
        density=max(schema.density or 1.0 for schema in schemas),
        is_stream=job.stream is not None,
        is_on_gpu=is_asynchronous(get_device_rows(job)),
    )


def _is_contiguous(rows: RowSet) -> bool:
    return len(rows.runs) <= 1 and all(len(run.pattern) == 1 for run in rows.runs)
