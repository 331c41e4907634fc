"""The `PassTask` contract, which every implementation must pass."""

import pickle
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import streampca as sp
from streampca.api.fitting import prepare_job
from streampca.decomposition.projection import Centering
from streampca.decomposition.solvers import gram_tasks
from streampca.decomposition.solvers.gram import estimate_gram_workloads
from streampca.decomposition.solvers.products import ProductTask, ProductWorkload, RowScaling
from streampca.execution.executors.selection import open_executor
from streampca.execution.passes import PartitionRunner, PassTask, run_pass
from streampca.execution.planning.budget import MemoryBudget
from streampca.execution.progress import PassCancelledError, ProgressTracker
from streampca.execution.tasks.moments import create_scatter_task
from streampca.execution.tasks.scan import ScanTask
from streampca.execution.tasks.transform import TransformTask
from streampca.execution.tasks.write_scores import WriteScoresTask
from streampca.filesystem.location import Location
from streampca.writers.arrays import NpyWriter
from streampca.writers.base import OutputLayout
from tests.execution.toy_task import RowSumTask
from tests.helpers import create_rows, measure_peak_bytes, write_zarr

ROW_COUNT, FEATURE_COUNT, MEMORY_LIMIT = 240, 900, 10**9
X = np.random.default_rng(0).normal(100, 1, (ROW_COUNT, FEATURE_COUNT))
Z = X - X.mean(axis=0)
OPERAND = create_rows(FEATURE_COUNT, 3, offset=0)
FLOAT64 = np.dtype(np.float64)


class Case(NamedTuple):
    task: PassTask
    # Maps the merged result to an array that does not depend on the partitioning.
    summarize: Callable
    expected: np.ndarray


class Multiplier:
    """A `RowMap` and a `BatchReducer` that multiply rows by `OPERAND`."""

    output_count = OPERAND.shape[1]

    def __call__(self, rows, out):
        np.matmul(rows, OPERAND, out=out)

    def reduce_batch(self, rows, row_indices, input_index):
        return [np.c_[row_indices, rows @ OPERAND]]

    def merge_results(self, results):
        return [block for result in results for block in result]


def create_row_scaling():
    state = sp.accumulate(X).scatter_state
    return RowScaling(Centering.from_state(state, "error"), np.ones(FEATURE_COUNT), False)


def create_column_blocks(block_columns):
    sqrt_weights, deflation = np.ones(ROW_COUNT), np.empty((0, ROW_COUNT))
    scaling = create_row_scaling()
    return gram_tasks.ColumnBlocks(scaling, sqrt_weights, deflation, block_columns, FLOAT64, False)


def create_block_workload(job):
    """The estimate for a worker that holds the column block itself."""
    workload, _ = estimate_gram_workloads(job, 3, MemoryBudget.from_option(MEMORY_LIMIT))
    memory = workload.memory
    return replace(workload, memory=replace(memory, buffers=memory.buffers + memory.driver))


def join_fragments(fragments):
    row_counts = [len(rows) for _, rows in fragments]
    assert [first_row for first_row, _ in fragments] == np.cumsum([0, *row_counts[:-1]]).tolist()
    return np.concatenate([rows for _, rows in fragments])


def create_write_case(job, directory):
    output, layout = Location.parse(directory / "scores.npy"), OutputLayout.create(MEMORY_LIMIT)
    writer = NpyWriter(output, Multiplier.output_count, FLOAT64, layout)
    writer.create(ROW_COUNT)

    def read_scores(fragments):
        writer.write_fragments(fragments)
        writer.finish(ROW_COUNT)
        return np.load(writer.temporary.path)

    task = WriteScoresTask(Multiplier(), FLOAT64, MEMORY_LIMIT, writer=writer, row_offset=0)
    return Case(task, read_scores, X @ OPERAND)


def create_krylov_case(job, directory):
    task = ProductTask(ProductWorkload(3, 0), create_row_scaling(), OPERAND, applies_z_first=True)
    return Case(task, lambda result: result[:-1], Z.T @ (Z @ OPERAND))


# Each function takes the job and a directory.
CASE_FACTORIES = {
    "accumulate": lambda job, _: Case(
        create_scatter_task(job), lambda state: np.tril(state.scatter_lower), np.tril(Z.T @ Z)
    ),
    "transform": lambda *_: Case(
        TransformTask(Multiplier(), FLOAT64, MEMORY_LIMIT), join_fragments, X @ OPERAND
    ),
    "write scores": create_write_case,
    "scan": lambda *_: Case(
        ScanTask(Multiplier(), OPERAND.size, 32, MEMORY_LIMIT),
        np.concatenate,
        np.c_[np.arange(ROW_COUNT), X @ OPERAND],
    ),
    "gram": lambda job, _: Case(
        gram_tasks.GramTask(create_block_workload(job), create_column_blocks(300)),
        np.tril,
        np.tril(Z @ Z.T),
    ),
    "gram block": lambda job, _: Case(
        gram_tasks.LoadBlockTask(
            create_block_workload(job), create_column_blocks(FEATURE_COUNT), 0, None
        ),
        join_fragments,
        X,
    ),
    "gram weights": lambda job, _: Case(
        gram_tasks.RowWeightsTask(create_block_workload(job), create_row_scaling()),
        lambda result: np.concatenate([rows.row_indices * rows.sqrt_weights for rows in result]),
        np.arange(ROW_COUNT),
    ),
    "krylov": create_krylov_case,
    "toy": lambda *_: Case(RowSumTask(), np.concatenate, X.sum(axis=1)),
}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_zarr(tmp_path_factory.mktemp("data") / "x.zarr", X, (40, 300))


@pytest.fixture(params=CASE_FACTORIES)
def case(request, path, tmp_path):
    job, _ = prepare_job(path, {})
    return CASE_FACTORIES[request.param](job, tmp_path)


def create_plan(executor, job, task):
    plan = executor.create_plan(job, task)
    if not isinstance(task, gram_tasks.GramTask):
        return plan
    # This task alone is partitioned by column.
    starts = range(0, FEATURE_COUNT, task.blocks.block_columns)
    by_column = gram_tasks.ColumnPartitioning(**vars(plan.partitioning), starts=starts)
    return replace(plan, partitioning=by_column)


def run_task(task, path, **keywords):
    job, options = prepare_job(path, keywords)
    with open_executor(job, options) as executor:
        return run_pass(create_plan(executor, job, task), task).result


@pytest.fixture
def partitioning(case, path):
    """Three partitions."""
    job, options = prepare_job(path, {"workers": 3})
    with open_executor(job, options) as executor:
        return replace(create_plan(executor, job, case.task).partitioning, partition_count=3)


def run_partitions(task, partitioning, tracker=None):
    run = PartitionRunner(
        task, "error", tracker or ProgressTracker(), partitioning.sizing.block_rows
    )
    return [run(partition) for partition in partitioning.iterate_partitions()]


def assert_result_matches(case, result):
    assert_allclose(case.summarize(result), case.expected, rtol=1e-12, atol=1e-9)


@pytest.mark.parametrize("workers", [1, 3])
def test_task_runs_on_threads(case, path, workers):
    assert_result_matches(case, run_task(case.task, path, workers=workers))


def test_task_runs_on_a_cluster(case, path, client):
    assert_result_matches(case, run_task(case.task, path, client=client))


def test_run_partition_consumes_every_batch(case, partitioning):
    read_counts = [output.read_count for output in run_partitions(case.task, partitioning)]
    assert read_counts == [partition.row_count for partition in partitioning.iterate_partitions()]


def test_run_partition_can_be_repeated_on_a_pickled_copy(case, partitioning):
    summaries = []
    for task in case.task, case.task, pickle.loads(pickle.dumps(case.task)):
        outputs = pickle.loads(pickle.dumps(run_partitions(task, partitioning)))
        first, second, third = (output.result for output in outputs)
        merged = task.merge_results(task.merge_results(first, second, None), third, None)
        summaries.append(case.summarize(merged))
    assert_array_equal(summaries[1], summaries[0])
    assert_array_equal(summaries[2], summaries[0])


def test_merge_is_associative_and_modifies_only_scratch(case, partitioning):
    first, second, third = (output.result for output in run_partitions(case.task, partitioning))
    merge, before = case.task.merge_results, pickle.dumps((first, second, third))
    left, right = merge(first, second, None), merge(second, third, None)
    assert_result_matches(case, merge(left, third, left))
    assert_result_matches(case, merge(first, right, right))
    assert pickle.dumps((first, second, third)) == before


def test_cancellation_stops_the_task(case, partitioning):
    (tracker := ProgressTracker()).cancel()
    with pytest.raises(PassCancelledError):
        run_partitions(case.task, partitioning, tracker)


def test_estimate_bytes_is_an_upper_bound(case, partitioning):
    job, cost, _, block_rows, memory = partitioning.sizing
    # The estimate omits the unused rows of a block, which tracemalloc counts but are never mapped.
    run = PartitionRunner(case.task, "error", ProgressTracker(), min(block_rows, ROW_COUNT))
    run_first = partial(run, next(partitioning.iterate_partitions()))
    run_first()
    assert measure_peak_bytes(run_first) <= memory.reader + memory.buffers + memory.result
    assert cost == case.task.estimate_cost(job)
    assert cost.flops_per_row >= 0
