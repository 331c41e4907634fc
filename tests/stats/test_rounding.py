"""Nothing that divides by a variance amplifies the rounding of the input's dtype."""

import numpy as np
import pandas as pd
import pytest

import streampca as sp

RNG = np.random.default_rng(0)
EXACT_ROWS = RNG.normal(size=(400, 3)) @ RNG.normal(size=(3, 6)) + 100
ROWS = EXACT_ROWS.astype(np.float32)


def assert_has_rank_three(model, rows=ROWS):
    scores = model.transform(rows)
    np.testing.assert_allclose(scores[:, :3].var(axis=0), 1, rtol=1e-5)
    assert not scores[:, 3:].any()


@pytest.mark.parametrize("solver", ["scatter", "gram", "krylov"])
@pytest.mark.parametrize("standardize", [False, True])
def test_whitening_maps_rounding_to_zero(solver, standardize):
    for rows in ROWS, (EXACT_ROWS - 100).astype(np.float16), EXACT_ROWS + 1e12:
        model = sp.pca(rows, 5, whiten=True, solver=solver, standardize=standardize)
        assert_has_rank_three(model, rows.astype(np.float64))
        assert model.variances.all()


def test_small_variances_of_exact_input_are_whitened():
    integers = RNG.integers(0, 4, size=(400, 2)) + 2**60
    for rows in ROWS.astype(np.float64), integers, ROWS[:, :3] * np.float32([1e9, 1, 1e-9]):
        np.testing.assert_allclose(sp.pca(rows, whiten=True).transform(rows).var(axis=0), 1, 1e-2)


def test_roundoff_survives_merge_save_and_update(tmp_path):
    first, second = sp.accumulate(EXACT_ROWS[:200]), sp.accumulate(ROWS[200:], workers=1)
    sp.save(first + second, tmp_path / "merged.npz")
    accumulator = sp.Accumulator.from_moments(second).update(EXACT_ROWS[:200])
    for state in (
        tmp_path / "merged.npz",
        second + first,
        accumulator,
        sp.Accumulator(window=400).update(EXACT_ROWS[:200]).update(ROWS[200:]),
        iter([EXACT_ROWS[:200], ROWS[200:]]),
    ):
        assert_has_rank_three(sp.pca(state, whiten=True))
    (directory := tmp_path / "days").mkdir()
    for day, rows in enumerate([ROWS[:200], EXACT_ROWS[:50], EXACT_ROWS[200:]]):
        np.save(directory / f"{day}.npy", rows)
        sp.update(tmp_path / "model.npz", directory, whiten=True)
    (directory / "1.npy").unlink()
    assert_has_rank_three(sp.update(tmp_path / "model.npz", directory, on_change="replace"))


def test_each_column_of_a_table_has_its_own_roundoff(tmp_path):
    frame = pd.DataFrame(ROWS, columns=list("abcdef"))
    frame["time"] = 1e9 + RNG.normal(size=400)
    frame.to_parquet(tmp_path / "rows.parquet")
    reordered = sp.accumulate(frame[:200]) + sp.accumulate(frame.iloc[200:, ::-1])
    sp.save(reordered, tmp_path / "moments.npz")
    for source in (
        tmp_path / "rows.parquet",
        tmp_path / "moments.npz",
        sp.Accumulator().update(frame),
        reordered.select(list(frame)[::-1]),
    ):
        variances = sp.pca(source, whiten=True).transform(frame).var(axis=0)
        np.testing.assert_allclose(variances, [1, 1, 1, 1, 0, 0, 0], rtol=1e-6)


@pytest.mark.parametrize("method", ["zca", "pca", "cholesky"])
def test_whitening_matrix_maps_rounding_to_zero(method):
    moments = sp.accumulate(ROWS)
    whitened = (ROWS - moments.mean) @ moments.whitening_matrix(method).T
    eigenvalues = np.linalg.eigvalsh(np.cov(whitened.T, ddof=0))
    np.testing.assert_allclose(eigenvalues, [0, 0, 0, 1, 1, 1], atol=1e-9)


def test_inverses_refuse_rounding():
    moments = sp.accumulate(ROWS)
    for invert in (
        moments.precision,
        lambda: moments.regress(0),
        sp.StreamingPCA().fit(ROWS).get_precision,
        sp.StreamingPCA(3).fit(ROWS).get_precision,
    ):
        with pytest.raises(sp.StreamPCAError, match="singular.*rounding"):
            invert()
    assert np.isfinite(moments.precision(shrinkage=0.01)).all()
    assert moments.regress(0, ridge=1e-3).r_squared == pytest.approx(1)


def test_monitoring_ignores_rounding_but_detects_a_violation():
    model, expected = sp.pca(ROWS), sp.pca(EXACT_ROWS)
    statistics = model.monitor(ROWS)
    np.testing.assert_allclose(statistics[:, 1:], expected.monitor(EXACT_ROWS)[:, 1:], atol=0.02)
    assert model.control_limits()[1:] == pytest.approx(expected.control_limits()[1:])
    assert len(model.compare(expected).angles) == 3
    rows = ROWS.copy()
    rows[7, 2] += 0.01
    assert [outlier.row for outlier in model.odd_rows(rows).rows] == [7]
