"""`Accumulator`: batch types, atomic updates, threads, windows and decay."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import streampca as sp
from tests.helpers import assert_moments_match, create_rows, measure_peak_bytes

ACCUMULATOR_OPTIONS = [{}, {"window": 10**6}, {"half_life": 1e30}]


def test_snapshots_are_immutable_and_input_buffers_are_not_referenced():
    x, accumulator, buffer = create_rows(), sp.Accumulator(), np.empty((100, 6))
    snapshots = []
    for batch in np.split(x, 5):
        buffer[:] = batch
        accumulator.update(buffer[:50]).update(buffer[50:])
        snapshots.append(accumulator.moments)
    for batch_count, moments in enumerate(snapshots, 1):
        assert_moments_match(moments, x[: 100 * batch_count])


@pytest.mark.parametrize("options", ACCUMULATOR_OPTIONS)
def test_batches_of_any_type_and_layout(options):
    x = np.random.default_rng(0).integers(0, 100, (70, 6))
    batches = [x[:10].astype("u1"), x[10:20].astype(">f4"), np.asfortranarray(x[20:30])]
    batches += [x[30:40].tolist(), x[40:50].reshape(10, 2, 3), x[:0], *x[50:].astype("f2")]
    accumulator = sp.Accumulator(**options)
    for batch in batches:
        accumulator.update(batch)
    assert_moments_match(accumulator, x)


def create_rows_with_value(row_count, value):
    x = create_rows(row_count, seed=5)
    x[row_count - 2, 4] = value
    return x


@pytest.mark.parametrize("options", ACCUMULATOR_OPTIONS)
@pytest.mark.parametrize(
    ("batch", "weights", "message"),
    [
        (create_rows_with_value(9, np.nan), None, "NaN at row 7, column 4"),
        (create_rows_with_value(200_000, -np.inf), None, "infinity at row 199998, column 4"),
        (create_rows_with_value(9, 1e200), None, "1e\\+200 at row 7, column 4"),
        (create_rows_with_value(9, np.nan), np.zeros(9), "NaN at row 7"),
        (np.ma.masked_equal(create_rows_with_value(9, -1), -1), None, "NaN at row 7, column 4"),
        (create_rows(feature_count=5), None, "has 5 features, but the accumulator has 6"),
        (create_rows() * 1j, None, "Complex"),
        ([list("abcdef")], None, "text"),
        (np.array([[1, 2, 3, 4, 5, "6"]], object), None, "text, '6', at index \\(0, 5\\)"),
        ([[1, 2], [3]], None, "not a rectangular"),
        (3.0, None, "batch must have shape .* scalar 3.0"),
        (create_rows(3), [1, -1, 1], "weight of row 1 is -1"),
        (create_rows(3), [1, 1, np.nan], "weight of row 2 is nan"),
        (create_rows(3), [1, 1], "weights has shape \\(2,\\), but there are 3 rows"),
    ],
)
def test_rejected_batch_changes_nothing(options, batch, weights, message):
    x = create_rows(20)
    accumulator = sp.Accumulator(**options).update(x[:10])
    with pytest.raises(sp.StreamPCAError, match=message):
        accumulator.update(batch, weights)
    assert_moments_match(accumulator.update(x[10:]), x)


def test_rejected_first_batch_does_not_set_the_feature_count():
    accumulator = sp.Accumulator()
    with pytest.raises(sp.StreamPCAError, match="NaN"):
        accumulator.update([1.0, np.nan])
    assert_moments_match(accumulator.update(create_rows()), create_rows())


def test_rows_with_nan_can_be_dropped_but_not_those_with_infinity():
    accumulator = sp.Accumulator(missing="drop").update(create_rows_with_value(9, np.nan))
    assert accumulator.moments.dropped == 1
    assert_moments_match(accumulator, np.delete(create_rows_with_value(9, 0), 7, axis=0))
    batch = create_rows_with_value(9, np.inf)
    batch[0, 0] = np.nan
    with pytest.raises(sp.StreamPCAError, match="infinity at row 7"):
        accumulator.update(batch)


def test_frames_and_their_rows_are_aligned_by_name():
    frame = pd.DataFrame(create_rows(30, 3), columns=list("abc")).assign(label="x")
    accumulator = sp.Accumulator().update(frame[:20]).update(frame[20:29][list("cab")])
    accumulator.update(frame.iloc[29][["label", "c", "b", "a"]])
    assert_moments_match(accumulator, create_rows(30, 3))
    assert accumulator.moments.feature_names == list("abc")
    with pytest.raises(sp.StreamPCAError, match="has the column 'd'"):
        accumulator.update(frame.assign(d=1.0))


@pytest.mark.parametrize("options", ACCUMULATOR_OPTIONS)
def test_concurrent_updates_lose_no_rows(options):
    x, accumulator = create_rows(20_000), sp.Accumulator(**options)

    def add_batch(batch):
        accumulator.update(batch)
        return len(batch) == 11 and accumulator.moments

    with ThreadPoolExecutor(8) as executor:
        list(executor.map(add_batch, np.array_split(x, 1900)))
    assert_moments_match(accumulator, x)


batch_sizes = st.lists(st.integers(0, 400), min_size=1, max_size=12).filter(sum)


@given(st.integers(1, 700), batch_sizes, st.booleans())
def test_a_window_holds_exactly_the_last_rows(window, sizes, weighted):
    x = create_rows(sum(sizes), 3, 1e9)
    x[0] = 1e15
    weights = np.linspace(1, 2, len(x)) if weighted else np.ones(len(x))
    accumulator, stop, snapshots = sp.Accumulator(window=window), 0, []
    for size in sizes:
        rows = slice(stop, stop := stop + size)
        accumulator.update(x[rows], weights[rows] if weighted else None)
        snapshots.append((accumulator.moments, slice(max(0, stop - window), stop)))
    for moments, rows in snapshots:
        if rows.stop:
            assert_moments_match(moments, x[rows], weights[rows])
            np.testing.assert_array_equal(
                np.concatenate([segment.rows for segment in moments.window_rows]), x[rows]
            )


@given(st.sampled_from([0.5, 7, 300, 1e6]), batch_sizes, st.booleans())
def test_decay_is_independent_of_batch_sizes(half_life, sizes, snapshots):
    x, accumulator = create_rows(sum(sizes), 3, 1e9), sp.Accumulator(half_life=half_life)
    for batch in np.split(x, np.cumsum(sizes)):
        accumulator.update(batch)
        if snapshots:
            accumulator.moments  # noqa: B018
    weights = np.longdouble(0.5) ** (np.arange(len(x))[::-1] / np.longdouble(half_life))
    assert_moments_match(accumulator, x, weights)
    assert accumulator.moments.weight == pytest.approx(float(weights.sum()), rel=1e-14)


@pytest.mark.parametrize("options", [{}, {"window": 150}, {"half_life": 40}])
def test_copied_and_loaded_accumulators_continue_identically(options, tmp_path):
    x = create_rows(offset=1e9)
    accumulator = sp.Accumulator(**options).update(x[:300])
    sp.save(accumulator, tmp_path / "a.npz")
    others = [sp.load(tmp_path / "a.npz"), pickle.loads(pickle.dumps(accumulator))]
    others.append(copy.copy(accumulator))
    expected = accumulator.update(x[300:350]).moments
    for other in others:
        moments = other.update(x[300:350]).moments
        assert moments.count == expected.count
        np.testing.assert_allclose(moments.scatter, expected.scatter, rtol=0, atol=1e-11)


@pytest.mark.parametrize("options", [{"window": 5}, {"half_life": 5}])
def test_windowed_and_decayed_states_do_not_merge(options):
    moments = sp.Accumulator(**options).update(create_rows()).moments
    with pytest.raises(sp.StreamPCAError, match="cannot be merged"):
        sp.accumulate(create_rows()) + moments


@pytest.mark.parametrize("options", [{"window": 20_000}, {"half_life": 100}, {}])
def test_memory_does_not_grow_with_the_rows(options):
    batch = create_rows(5000, 16)

    def accumulate_batches():
        accumulator = sp.Accumulator(**options)
        for _ in range(100):
            accumulator.update(batch).moments  # noqa: B018

    assert measure_peak_bytes(accumulate_batches) < 10 * batch.nbytes


@pytest.mark.parametrize(
    "settings",
    [
        {"window": 0},
        {"window": 2.5},
        {"half_life": 0},
        {"half_life": np.inf},
        {"window": 3, "half_life": 3},
        {"precision": "half"},
    ],
)
def test_invalid_options_are_rejected(settings):
    with pytest.raises(sp.StreamPCAError, match=next(iter(settings))):
        sp.Accumulator(**settings)
