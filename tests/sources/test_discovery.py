"""Every type of array input, and the options that select rows and columns from it."""

import sys

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import zarr
from hypothesis import given
from hypothesis import strategies as st

import streampca as sp
from tests.helpers import assert_moments_match, create_rows, write_zarr

X = create_rows(300, 6, 1e9)
WEIGHTS = np.random.default_rng(3).random(300)


def save_npy(path, x):
    np.save(path, x)
    return path


def write_directory(directory, x):
    (directory / "chunks").mkdir()
    save_npy(directory / "chunks" / "part2.npy", x[:90])
    write_zarr(directory / "chunks" / "part10.zarr", x[90:200], (32, 4))
    save_npy(directory / "empty.npy", x[:0])
    save_npy(directory / "last.npy", x[200:])
    for ignored_name in "README.txt", "._last.npy", "model.npz":
        (directory / ignored_name).write_text("not data")
    return directory


def create_uncounted_array(x):
    """Unknown row counts, with one block that is empty once computed."""
    padded = np.concatenate([x[:100], np.full((50, x.shape[1]), -1.0), x[100:]])
    array = da.from_array(padded, (50, 4))
    return array[array[:, 0] != -1]


SOURCE_FACTORIES = {
    "array": lambda x, _: x,
    "Fortran array": lambda x, _: np.asfortranarray(x),
    "3-D array": lambda x, _: x.reshape(-1, 2, 3),
    "lists": lambda x, _: x.tolist(),
    "list of rows": lambda x, _: list(x),
    "frame": lambda x, _: pd.DataFrame(x),
    "npy": lambda x, directory: save_npy(directory / "x.npy", x),
    "big-endian npy": lambda x, directory: str(save_npy(directory / "x.npy", x.astype(">f8"))),
    "Fortran 3-D npy": lambda x, directory: save_npy(
        directory / "x.npy", np.asfortranarray(x.reshape(-1, 2, 3))
    ),
    "memory map": lambda x, directory: np.load(save_npy(directory / "x.npy", np.r_[x[:3], x]), "r")[
        3:
    ],
    "zarr": lambda x, directory: write_zarr(directory / "x.zarr", x, (32, 4)),
    "dask": lambda x, _: da.from_array(x, ((10, 0, 90, 200), (1, 5))),
    "3-D dask": lambda x, _: da.from_array(x.reshape(-1, 2, 3), (70, 1, 2)),
    "dask over zarr": lambda x, directory: da.from_zarr(
        write_zarr(directory / "x.zarr", x, (32, 4))
    ),
    "uncounted dask": lambda x, _: create_uncounted_array(x),
    "mixed list": lambda x, directory: [
        x[:50],
        da.from_array(x[50:99], 20),
        save_npy(directory / "x.npy", x[99:]),
    ],
    "directory": lambda x, directory: write_directory(directory, x),
    "glob": lambda x, directory: f"{write_directory(directory, x)}/**",
    "generator of paths": lambda x, directory: (
        save_npy(directory / f"{i}.npy", x[i : i + 150]) for i in (0, 150)
    ),
    "batches": lambda x, _: iter(np.split(x, [1, 1, 70, 299])),
    "generator of rows": lambda x, _: (row for row in x),
}


@pytest.fixture(params=SOURCE_FACTORIES)
def create_source(request, tmp_path_factory):
    return lambda x: SOURCE_FACTORIES[request.param](x, tmp_path_factory.mktemp("source"))


@pytest.mark.parametrize("workers", [None, 3])
def test_every_source(create_source, workers):
    assert_moments_match(sp.accumulate(create_source(X), workers=workers), X)


@pytest.mark.parametrize("rows", [slice(33, 250), slice(5, None, 7), WEIGHTS > 0.5])
def test_selections_and_weights(create_source, rows):
    options = {"rows": rows, "columns": [4, 1, 0, 2], "exclude": 2, "weights": WEIGHTS}
    moments = sp.accumulate(create_source(X), workers=2, **options)
    assert_moments_match(moments, X[rows][:, [4, 1, 0]], WEIGHTS[rows])


def test_nan_is_reported_or_dropped(create_source):
    x = X.copy()
    x[42, 4] = np.nan
    with pytest.raises(sp.StreamPCAError, match="NaN at row 42, column 4"):
        sp.accumulate(create_source(x), rows=slice(2, None, 2), columns=[4, 0])
    assert_moments_match(sp.accumulate(create_source(x), missing="drop"), np.delete(X, 42, axis=0))


@pytest.mark.parametrize("out", [None, "scores.npy", "scores.zarr"])
def test_transform_accepts_every_source(create_source, out, tmp_path):
    model = sp.pca(X, 2, exclude=[1])
    scores = model.transform(create_source(X), out and tmp_path / out, workers=2)
    if out:
        scores = (np.load if out.endswith("npy") else zarr.open_array)(tmp_path / out)[...]
    np.testing.assert_allclose(np.asarray(scores), model.transform(X), rtol=0, atol=1e-13)


@given(
    st.lists(st.integers(0, 300), max_size=8),
    st.lists(st.integers(1, 5), max_size=3, unique=True),
    st.integers(1, 4),
    st.integers(0, 99),
)
def test_any_chunking_order_and_worker_count(row_splits, column_splits, workers, seed):
    shuffled = np.random.default_rng(seed).permutation(X)
    row_chunks, column_chunks = (
        np.diff([0, *sorted(row_splits), 300]),
        np.diff([0, *sorted(column_splits), 6]),
    )
    chunked = da.from_array(shuffled, (tuple(row_chunks.tolist()), tuple(column_chunks.tolist())))
    assert_moments_match(sp.accumulate(chunked, workers=workers), X)
    assert_moments_match(sp.accumulate(np.split(shuffled, sorted(row_splits)), workers=workers), X)


def test_weights_from_any_source(tmp_path):
    path = write_zarr(tmp_path / "w.zarr", WEIGHTS, (41,))
    for weights in path, da.from_array(WEIGHTS, 77), WEIGHTS.tolist(), iter(np.split(WEIGHTS, 3)):
        assert_moments_match(
            sp.accumulate(da.from_array(X, 50), weights=weights, workers=2), X, WEIGHTS
        )
    combined = create_uncounted_array(np.c_[X, WEIGHTS])
    assert_moments_match(sp.accumulate(combined[:, :6], weights=combined[:, 6]), X, WEIGHTS)


def test_frame_names_text_and_weight_column():
    frame = pd.DataFrame(X[:, :2], columns=["a", "b"]).assign(label="x", w=WEIGHTS)
    moments = sp.accumulate(frame, weights="w")
    assert moments.feature_names == ["a", "b"]
    assert_moments_match(moments, X[:, :2], WEIGHTS)
    with pytest.raises(sp.StreamPCAError, match="'label'.*text"):
        sp.accumulate(frame, columns=["a", "label"])
    frame["b"] = frame["b"].astype(object)
    frame.loc[7, "b"] = "n/a"
    with pytest.raises(sp.StreamPCAError, match="'b'.*'n/a', at index .7"):
        sp.accumulate(frame)


def test_stream_is_not_read_past_selected_rows():
    batches = iter(np.split(X, 10))
    assert_moments_match(sp.accumulate(batches, rows=slice(45)), X[:45])
    assert len(list(batches)) == 8


def test_copy_on_write_map_keeps_changes(tmp_path):
    mapped = np.load(save_npy(tmp_path / "x.npy", X), "c")
    mapped += 5
    sp.accumulate(mapped)
    np.testing.assert_array_equal(mapped, X + 5)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_mapped_pages_do_not_stay_resident(tmp_path):
    def get_resident_kilobytes():
        with open("/proc/self/status") as status:
            return sum(int(line.split()[1]) for line in status if line.startswith(("RssF", "RssS")))

    mapped = np.load(save_npy(tmp_path / "x.npy", np.ones((1_000_000, 16))), "r")
    sp.accumulate(X, workers=2)
    before = get_resident_kilobytes()
    assert sp.accumulate(mapped).count == len(mapped)
    assert get_resident_kilobytes() - before < mapped.nbytes / 1024 / 4


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (X[:0], {}, "no rows"),
        ([], {}, "no rows"),
        (iter([X[:0]]), {}, "no rows"),
        (X, {"rows": slice(400, None)}, "no rows selected"),
        (X * np.nan, {"missing": "drop"}, "every column of the array is NaN in every row"),
        (np.where(np.eye(3), np.nan, 1), {"missing": "drop"}, "all 3 were dropped"),
        (X[:, :0], {}, "No numeric column"),
        (X.astype(str), {}, "text"),
        (np.zeros((3, 2), "M8[s]"), {}, "dates"),
        ({"a": X}, {}, "Cannot read a dict"),
        (np.float64(3), {}, "single value"),
        ([X, X[:, :5]], {}, "item 1 of the list has 5 features, but item 0 of the list has 6"),
        (iter([X, X[:, :5]]), {}, "batch 1 of the stream has 5 features"),
        (X, {"rows": [1, 2]}, "slice or a 1-D boolean mask"),
        (X, {"rows": np.ones(7, bool)}, "7 entries, but the data has 300"),
        (iter([X]), {"rows": np.ones(7, bool)}, "7 entries, but the data has 300"),
        (iter([X]), {"rows": slice(-5, None)}, "end of a stream"),
        (X, {"columns": [6]}, "column 6, but there are only 6"),
        (X, {"columns": [1, 1]}, "more than once"),
        (X, {"columns": ["a"]}, "have no names"),
        (X, {"exclude": slice(None)}, "No column is selected"),
        (X, {"weights": WEIGHTS[1:]}, "299 entries"),
        (iter([X]), {"weights": WEIGHTS[1:]}, "299 entries"),
        (iter([X[1:]]), {"weights": WEIGHTS}, "300 entries"),
        (X, {"weights": X}, "must be 1-D"),
        (X, {"weights": 1.0 - 2 * (np.arange(300) == 250), "workers": 2}, "row 250 is -1"),
        (X, {"workers": 0}, "workers"),
        (X, {"memory": "lots"}, "memory"),
        (X, {"absent": "zero"}, "absent"),
        (X, {"part": (3, 3)}, "no part 3/3"),
    ],
)
def test_invalid_input(source, options, message):
    with pytest.raises(sp.StreamPCAError, match=message):
        sp.accumulate(source, **options)


def test_unknown_option_error_suggests_name():
    with pytest.raises(TypeError, match="Did you mean 'workers'"):
        sp.accumulate(X, worker=2)


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda data: data[:-8], "truncated"),
        (lambda data: data[:40], "truncated"),
        (lambda data: b"", "truncated"),
        (lambda data: data + data, "beyond the array"),
        (lambda data: b"a,b\n1,2\n", "not a .npy file"),
    ],
)
def test_corrupt_npy(corrupt, message, tmp_path):
    path = save_npy(tmp_path / "x.npy", X)
    path.write_bytes(corrupt(path.read_bytes()))
    with pytest.raises(sp.StreamPCAError, match=f"x.npy.*{message}"):
        sp.accumulate(tmp_path)


def test_same_file_under_two_paths_is_rejected(tmp_path):
    (tmp_path / "link.npy").symlink_to(save_npy(tmp_path / "x.npy", X))
    with pytest.raises(sp.StreamPCAError, match="same source"):
        sp.accumulate(tmp_path)


def test_brackets_in_existing_path_are_not_a_glob(tmp_path):
    assert_moments_match(sp.accumulate(save_npy(tmp_path / "run[1].npy", X)), X)


def test_missing_extra_error_names_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    monkeypatch.delitem(sys.modules, "streampca.execution.executors.distributed", raising=False)
    with pytest.raises(ImportError, match=r"streampca\[cluster\]"):
        sp.accumulate(X, client="tcp://127.0.0.1:1")


@pytest.mark.parametrize("dtype", ["f8", "f4", "i2", "u1"])
def test_in_memory_fast_path_matches_planned_path(dtype):
    x = create_rows(300, offset=100, dtype=dtype)
    in_memory, planned = sp.accumulate(x), sp.accumulate(x, workers=1)
    assert (in_memory.scatter == planned.scatter).all()
    assert (in_memory.mean == planned.mean).all()
    assert (in_memory.features, in_memory.settings) == (planned.features, planned.settings)
