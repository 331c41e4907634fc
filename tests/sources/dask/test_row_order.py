"""Graphs whose row order differs between computations."""

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from dask.delayed import Delayed

import streampca as sp
from streampca.execution.planning.opening import open_job
from streampca.execution.planning.row_order import pin_row_order
from streampca.options import parse_options
from streampca.sources.dask.row_order import find_unordered_shuffles, has_stable_order
from streampca.stats.settings import create_settings
from tests.helpers import assert_moments_match, create_rows

X = create_rows(48, 4, offset=0)
WEIGHTS = np.random.default_rng(1).uniform(0.5, 2, len(X))
NAMES = [*"abcd"]
TABLE = pd.DataFrame(X, columns=NAMES).assign(w=WEIGHTS, key=np.arange(len(X)) % 7)
FRAME = dd.from_pandas(TABLE, npartitions=3)


def permute_rows(block):
    """Unseeded: two calls on 10 rows or more agree less than once in a million times."""
    order = np.random.default_rng().permutation(len(block))
    return getattr(block, "iloc", block)[order]


KEYS = dd.from_pandas(pd.DataFrame({"key": range(7)}), npartitions=3)
UNSTABLE = {
    "shuffle": lambda: FRAME.shuffle("key"),
    "merge": lambda: FRAME.merge(KEYS, on="key"),
    "sort with ties": lambda: FRAME.sort_values("key"),
    "random function": lambda: FRAME.map_partitions(permute_rows, meta=TABLE[:0]),
}
STABLE = {
    "assign": lambda: FRAME.assign(a=FRAME.a - FRAME.a.mean()),
    "task shuffle": lambda: FRAME.shuffle("key", shuffle_method="tasks"),
    "sort": lambda: FRAME.sort_values("a"),
    "persist": lambda: FRAME.shuffle("key").persist(),
}
POSITIONAL_OPTIONS = [
    {"weights": WEIGHTS},
    {"rows": X[:, 0] > 0},
    {"part": (0, 2)},
]


def assert_same_model(actual, expected):
    np.testing.assert_allclose(actual.variances, expected.variances, rtol=1e-12)
    np.testing.assert_allclose(actual.components, expected.components, atol=1e-11)


@pytest.mark.parametrize(
    ("name", "solver"),
    [("shuffle", "gram"), ("merge", "gram"), ("random function", "gram"), ("shuffle", "krylov")],
)
def test_multi_pass_solvers(name, solver):
    model = sp.pca(UNSTABLE[name](), 2, columns=NAMES, weights="w", solver=solver)
    assert_same_model(model, sp.pca(X, 2, weights=WEIGHTS))


def test_gram_solver_refuses_unstable_graph_that_cannot_be_kept_in_memory():
    array = da.random.default_rng(0).random((40, 1000), chunks=(10, -1))
    options = parse_options({"memory": "300kB"})
    job = open_job(array, options, create_settings(options))
    assert pin_row_order(job, options) is job
    job = open_job(array.map_blocks(permute_rows, meta=X[:0]), options, job.settings)
    with pytest.raises(sp.StreamPCAError, match='solver="krylov"'):
        pin_row_order(job, options)


def test_gram_solver_on_arrays():
    shuffled = FRAME.shuffle("key")[NAMES].to_dask_array(lengths=True)
    permuted = da.from_array(X, (16, 4)).map_blocks(permute_rows, meta=X[:0])
    for array in shuffled, permuted:
        assert_same_model(sp.pca(array, 2, solver="gram"), sp.pca(X, 2))


def test_weights_from_the_same_shuffle():
    frame = FRAME.shuffle("key")
    array = frame[[*NAMES, "w"]].to_dask_array()
    for data, weights in (frame[NAMES], frame.w), (array[:, :4], array[:, 4]):
        assert_moments_match(sp.accumulate(data, weights=weights), X, WEIGHTS)
    model = sp.pca(frame[NAMES], 2, weights=frame[["w"]], solver="gram")
    assert_same_model(model, sp.pca(X, 2, weights=WEIGHTS))


@pytest.mark.parametrize("name", ["sort with ties", "random function"])
def test_row_indices_into_unstable_graph_are_refused(name):
    frame = UNSTABLE[name]()
    for options in POSITIONAL_OPTIONS:
        with pytest.raises(sp.StreamPCAError, match=rf"{next(iter(options))} .*persist\(\)"):
            sp.accumulate(frame, columns=NAMES, **options)
    for data in frame[NAMES].to_dask_array(), X:
        with pytest.raises(sp.StreamPCAError, match="weights identifies rows by index"):
            sp.accumulate(data, weights=frame.w.to_dask_array())


def test_slice_and_half_life_of_shuffled_frame_are_refused():
    frame = FRAME.shuffle("key")[NAMES]
    with pytest.raises(sp.StreamPCAError, match="rows identifies rows by index"):
        sp.accumulate(frame, rows=slice(20))
    with pytest.raises(sp.StreamPCAError, match="half_life identifies rows by index"):
        sp.StreamingPCA(2, half_life=10).fit(frame)


@pytest.mark.parametrize("name", STABLE)
def test_stable_graph_is_paired_by_index(name):
    frame = STABLE[name]()
    table, mask = frame.compute(), X[:, 0] > 0
    x = table[NAMES].to_numpy()
    moments = sp.accumulate(frame, columns=NAMES, weights=WEIGHTS, rows=mask)
    assert_moments_match(moments, x[mask], WEIGHTS[mask])
    assert_moments_match(sp.accumulate(frame[NAMES], weights=frame.w), x, table.w)


@pytest.mark.parametrize("name", ["shuffle", "random function"])
def test_kept_columns_stay_with_their_scores(name, tmp_path):
    model = sp.pca(TABLE[NAMES], 2)
    model.transform(UNSTABLE[name](), tmp_path / "s.parquet", keep="w")
    scores = pd.read_parquet(tmp_path / "s.parquet").set_index("w").loc[WEIGHTS]
    np.testing.assert_allclose(scores, model.transform(X), atol=1e-12)


def test_shuffle_keys_are_recognized():
    """Fails if Dask renames them."""
    for method, is_stable in ("disk", False), ("tasks", True):
        blocks = FRAME.shuffle("key", shuffle_method=method).to_delayed()
        assert has_stable_order(blocks, None) == is_stable
    for frame in (
        FRAME.shuffle("key", shuffle_method="p2p"),
        FRAME.merge(KEYS, on="key", shuffle_method="p2p"),
    ):
        assert len(find_unordered_shuffles(frame.to_delayed())) == 3


def test_persisted_partitions_are_not_taken_for_a_shuffle():
    blocks = FRAME.shuffle("key").to_delayed()
    shuffled = [Delayed(key, dict(blocks[0].dask)) for key in find_unordered_shuffles(blocks)]
    assert len(shuffled) == 3
    assert has_stable_order(dask.persist(*shuffled), None)


def test_outliers_of_shuffled_frame_are_refused():
    with pytest.raises(sp.StreamPCAError, match="odd_rows identifies rows by index"):
        sp.pca(TABLE[NAMES], 2).odd_rows(FRAME.shuffle("key")[NAMES])
