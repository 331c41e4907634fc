"""The `Statistic` contract, which every implementation must pass."""

import copy
import json
import pickle
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import streampca as sp
from streampca.api.functions import compute_statistic
from streampca.stats.scatter.statistic import ScatterStatistic
from streampca.stats.settings import Settings
from streampca.stats.statistic import (
    InputShape,
    SerializedState,
    Statistic,
    UpdateContext,
    WeightedRows,
)
from tests.helpers import (
    create_rows,
    measure_peak_bytes,
    open_counting_array,
    run_until_interrupted,
    write_zarr,
)
from tests.stats.toy_statistic import RangeStatistic

ROW_COUNT, FEATURE_COUNT = 600, 6
X = create_rows(ROW_COUNT, FEATURE_COUNT)
X_WITH_NAN = np.where(np.arange(X.size).reshape(X.shape) % 17 == 3, np.nan, X)


class Case(NamedTuple):
    statistic: Statistic
    # Maps a state to an array that does not depend on how its rows were partitioned.
    summarize: Callable
    # Computes the same array directly from rows.
    compute_reference: Callable
    rows: np.ndarray = X


def summarize_scatter(state):
    scatter = state.scatter_lower if state.is_diagonal else np.tril(state.scatter_lower)
    return np.r_[state.count, state.origin + state.offset, scatter.ravel()]


def compute_scatter(rows, select=np.tril):
    mean = np.nanmean(rows, axis=0)
    centered = np.nan_to_num(rows - mean)
    return np.r_[len(rows), mean, select(centered.T @ centered).ravel()]


CASES = {
    "scatter": Case(ScatterStatistic(Settings()), summarize_scatter, compute_scatter),
    "imputed scatter": Case(
        ScatterStatistic(Settings(missing="mean")), summarize_scatter, compute_scatter, X_WITH_NAN
    ),
    "diagonal scatter": Case(
        ScatterStatistic(Settings(), is_diagonal=True),
        summarize_scatter,
        lambda rows: compute_scatter(rows, np.diag),
    ),
    "toy": Case(
        RangeStatistic(),
        np.array,
        lambda rows: np.array([np.nanmin(rows, axis=0), np.nanmax(rows, axis=0)]),
        X_WITH_NAN,
    ),
}
pytestmark = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


def add_batches(statistic, batches, state=None):
    state = statistic.create_state(FEATURE_COUNT) if state is None else state
    return statistic.update_state(state, map(WeightedRows, batches), UpdateContext())


def assert_state_matches(case, state, rows):
    assert_allclose(case.summarize(state), case.compute_reference(rows), rtol=1e-12, atol=1e-9)


@given(st.lists(st.integers(0, ROW_COUNT), max_size=6), st.randoms(use_true_random=False))
def test_merge_is_associative_and_commutative(case, bounds, random):
    states = [add_batches(case.statistic, [rows]) for rows in np.split(case.rows, sorted(bounds))]
    while len(states) > 1:
        random.shuffle(states)
        states.append(case.statistic.merge_states(states.pop(), states.pop(), None))
    assert_state_matches(case, states[0], case.rows)


def test_empty_state_is_the_identity(case):
    statistic = case.statistic
    state, empty = add_batches(statistic, [case.rows]), statistic.create_state(FEATURE_COUNT)
    for result in (
        statistic.merge_states(empty, state, None),
        statistic.merge_states(state, empty, None),
        statistic.merge_states(state, add_batches(statistic, []), None),
        add_batches(statistic, [], state),
        add_batches(statistic, [case.rows[:0]], state),
    ):
        assert_state_matches(case, result, case.rows)


def test_update_modifies_neither_state_nor_batches(case):
    state, rows = add_batches(case.statistic, [case.rows[:100]]), case.rows[100:].copy()
    before = pickle.dumps(state)
    assert_state_matches(case, add_batches(case.statistic, np.split(rows, 5), state), case.rows)
    assert pickle.dumps(state) == before
    assert_array_equal(rows, case.rows[100:])


def test_update_keeps_no_reference_to_a_batch(case):
    def reuse_buffer():
        buffer = np.empty((100, FEATURE_COUNT))
        for rows in np.split(case.rows, 6):
            buffer[...] = rows
            yield buffer
        buffer[...] = 0

    assert_state_matches(case, add_batches(case.statistic, reuse_buffer()), case.rows)


def test_update_accepts_sparse_batches(case):
    rows = np.where(X > 1001, X, 0)
    state = add_batches(case.statistic, map(scipy.sparse.csr_array, np.split(rows, 3)))
    assert_state_matches(case, state, rows)


@pytest.mark.parametrize("scratch_index", [None, 0, 1])
@pytest.mark.parametrize("bound", [0, 200, ROW_COUNT])
def test_merge_modifies_only_scratch(case, scratch_index, bound):
    states = [add_batches(case.statistic, [rows]) for rows in np.split(case.rows, [bound])]
    before = list(map(pickle.dumps, states))
    scratch = None if scratch_index is None else states[scratch_index]
    merged = case.statistic.merge_states(*states, scratch)
    assert_state_matches(case, merged, case.rows)
    # A later merge may overwrite the result, so it must not share memory with an operand either.
    case.statistic.merge_states(merged, add_batches(case.statistic, [X + 9]), merged)
    for index in {0, 1} - {scratch_index}:
        assert pickle.dumps(states[index]) == before[index]


@pytest.mark.parametrize("row_count", [0, 200])
def test_state_round_trips_through_arrays_and_json(case, row_count, tmp_path):
    statistic = case.statistic
    state = add_batches(statistic, [case.rows[:row_count]] if row_count else [])
    arrays, metadata = statistic.serialize_state(state)
    np.savez(tmp_path / "state.npz", allow_pickle=False, **arrays)
    with np.load(tmp_path / "state.npz") as file:
        serialized = SerializedState(dict(file), json.loads(json.dumps(dict(metadata))))
    restored = statistic.deserialize_state(serialized)
    assert_array_equal(case.summarize(restored), case.summarize(state))
    assert_state_matches(case, add_batches(statistic, [case.rows[row_count:]], restored), case.rows)


def test_statistic_and_state_are_picklable(case):
    state = add_batches(case.statistic, [case.rows[:200]])
    statistic, state = pickle.loads(pickle.dumps((case.statistic, state)))
    assert_state_matches(case, add_batches(statistic, [case.rows[200:]], state), case.rows)


def test_repr_is_the_same_for_a_copy(case):
    assert repr(copy.deepcopy(case.statistic)) == repr(case.statistic)


@pytest.mark.parametrize(("row_count", "feature_count"), [(40_000, 16), (2000, 300)])
def test_estimate_bytes_is_an_upper_bound(case, row_count, feature_count):
    statistic, rows, batch_rows = case.statistic, create_rows(row_count, feature_count), 1000
    if np.isnan(case.rows).any():
        rows.ravel()[::17] = np.nan
    shape = InputShape(row_count, feature_count, batch_rows, 8, density=1.0, is_stream=False)
    estimate, states = statistic.estimate_bytes(shape, batch_rows), []

    def update():
        batches = map(WeightedRows, np.split(rows, row_count // batch_rows))
        empty = statistic.create_state(feature_count)
        states.append(statistic.update_state(empty, batches, UpdateContext(batch_rows)))

    update()
    # The estimate covers arrays, and not the Python objects around them.
    object_bytes = 2**17
    assert measure_peak_bytes(update) <= estimate.state + estimate.buffers + object_bytes
    arrays = statistic.serialize_state(states[0]).arrays.values()
    assert sum(array.nbytes for array in arrays) <= estimate.state + 64 * feature_count
    assert statistic.estimate_cost(shape).flops_per_row > 0


@pytest.mark.parametrize("workers", [1, 3])
def test_statistic_runs_on_threads(case, workers, tmp_path):
    path = write_zarr(tmp_path / "x.zarr", case.rows, (25, 4))
    state = compute_statistic(path, case.statistic, workers=workers, rows=slice(1, None, 2))
    assert_state_matches(case, state, case.rows[1::2])
    state = compute_statistic(iter(np.split(case.rows, 6)), case.statistic, workers=workers)
    assert_state_matches(case, state, case.rows)


def test_statistic_runs_on_a_cluster(case, client, tmp_path):
    path = write_zarr(tmp_path / "x.zarr", case.rows, (25, 4))
    array, reads = open_counting_array(path)
    assert_state_matches(case, compute_statistic(array, case.statistic, client=client), case.rows)
    assert not reads, "the driver read chunks itself"


def test_checkpoint_resumes_without_reading_finished_rows(case, tmp_path, monkeypatch):
    path = write_zarr(tmp_path / "x.zarr", case.rows, (25, FEATURE_COUNT))
    options = {"checkpoint": tmp_path / "run.npz", "workers": 1}
    run_until_interrupted(
        monkeypatch, lambda: compute_statistic(path, case.statistic, **options), 400
    )
    with pytest.raises(sp.StreamPCAError, match="was made with statistic="):
        compute_statistic(path, ScatterStatistic(Settings(precision="single")), **options)
    array, reads = open_counting_array(path)
    assert_state_matches(case, compute_statistic(array, case.statistic, **options), case.rows)
    # Up to three finished chunks are read, to verify the fingerprints.
    finished_chunks = {f"c/{index}/0" for index in range(300 // 25)}
    assert len(finished_chunks & set(reads)) <= 3
    assert len(reads) <= 300 // 25 + 3
