"""An option that was given is used or refused, and a saved one applies until it is overridden."""

from dataclasses import replace

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import streampca as sp
from streampca.api.functions import compute_statistic
from streampca.decomposition.pca_options import PCAOptions
from streampca.options import DECLARATIONS, Options, SolvingOptions, get_declarations
from streampca.stats.scatter.statistic import ScatterStatistic
from streampca.stats.settings import SAVED_OPTIONS, Settings
from tests.helpers import create_rows, invoke_cli, run_cli

X = create_rows(40, 3)
SOLVING = list(get_declarations(SolvingOptions))
# Two values for each option, of which the first is not the default.
VALUES = {"n_components": (2, 1), "ddof": (1, 0), "feature_weights": ([1, 2, 3], [3, 1, 1])} | {
    name: (not default, default)
    for name in SOLVING
    if isinstance(default := DECLARATIONS[name].default, bool)
}
SAVED = {name: VALUES[name][0] for name in SOLVING}
READING_VALUES = {
    "variable": "x",
    "sample_dims": (0,),
    "csv_options": {"header": True},
    "rows": slice(5),
    "missing": "drop",
    "absent": "fill",
    "client": "cluster",
    "checkpoint": "run.npz",
    "checkpoint_every": 1,
    "part": (0, 2),
    "weights": np.ones(40),
    "preprocess": ("l2",),
    "precision": "single",
    "allow_duplicate_times": True,
}


@pytest.fixture(autouse=True)
def create_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", X)


def format_flags(options):
    flags = []
    for name, value in options.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            flags.append(f"--{flag}" if value else f"--no-{flag}")
        else:
            flags.append(f"--{flag} {','.join(map(str, np.ravel(value)))}")
    return " ".join(flags)


def run_and_load(command_line, options):
    run_cli(f"{command_line} {format_flags(options)} -o out.npz")
    return sp.load("out.npz")


def assert_is_fit_with(model, options):
    assert model.pca_options == PCAOptions(**options)
    np.testing.assert_allclose(model.transform(X), sp.pca(X, **options).transform(X), atol=1e-9)


@pytest.mark.parametrize("name", [None, *SOLVING])
def test_solving_options_are_kept_unless_overridden(name):
    overrides = {name: VALUES[name][1]} if name else {}
    sp.save(model := sp.pca("x.npy", **SAVED), "model.npz")
    for index in 0, 1:
        run_cli(f"fit x.npy --part {index}/2 {format_flags(SAVED)} -o part{index}.npz")
        sp.save(sp.pca("x.npy", part=(index, 2), **SAVED), f"model{index}.npz")
    for result in (
        sp.pca(model, **overrides),
        sp.pca("model.npz", **overrides),
        sp.pca(sp.merge(["part0.npz", "part1.npz"]), **overrides),
        sp.pca(sp.load("part0.npz") + sp.load("part1.npz"), **overrides),
        run_and_load("fit model.npz", overrides),
        run_and_load("merge part0.npz part1.npz", overrides),
        run_and_load("merge model0.npz model1.npz", overrides),
        sp.update("model.npz", "x.npy", **overrides),
        sp.update("part0.npz", "x.npy", **overrides),
    ):
        assert_is_fit_with(result, SAVED | overrides)
        assert_is_fit_with(sp.pca(result.moments), {})


@pytest.mark.parametrize("name", SOLVING)
def test_conflicting_options_must_be_overridden(name):
    for index, value in enumerate(VALUES[name]):
        run_cli(f"fit x.npy --part {index}/2 {format_flags(SAVED | {name: value})} -o {index}.npz")
    assert f"different values of {name}" in invoke_cli("merge 0.npz 1.npz -o out.npz").stderr
    with pytest.raises(sp.StreamPCAError, match=f"different values of {name}"):
        sp.load("0.npz") + sp.load("1.npz")
    assert_is_fit_with(run_and_load("merge 0.npz 1.npz", {name: SAVED[name]}), SAVED)


@pytest.mark.parametrize("name", SOLVING)
def test_models_with_conflicting_options_are_refused(name):
    models = [
        sp.pca(rows, **SAVED | {name: value})
        for rows, value in zip(np.split(X, 2), VALUES[name], strict=True)
    ]
    with pytest.raises(sp.StreamPCAError, match=rf"different values of {name}.*\.moments"):
        sp.merge(models)
    for index, model in enumerate(models):
        sp.save(model, f"{index}.npz")
    assert f"different values of {name}" in invoke_cli("merge 0.npz 1.npz -o out.npz").stderr
    assert_is_fit_with(sp.pca(sp.merge(model.moments for model in models)), {})


def test_model_merged_with_moments_keeps_its_options():
    merged = sp.merge([sp.pca(X[:20], **SAVED), sp.accumulate(X[20:])])
    assert isinstance(merged, sp.Moments)
    sp.save(merged, "merged.npz")
    assert_is_fit_with(sp.pca("merged.npz"), SAVED)


def test_part_is_not_solved_before_the_merge():
    np.save("short.npy", X[:2])
    for index in range(3):
        run_cli(f"fit short.npy --part {index}/3 --ddof 1 -o {index}.npz")
    assert run_and_load("merge 0.npz 1.npz 2.npz", {}).ddof == 1


def test_saved_feature_weights_follow_the_selected_columns():
    model = sp.pca(sp.pca(X, 2, feature_weights=[1, 2, 3]), columns=[2, 0, 1])
    assert model.feature_weights.tolist() == [3, 1, 2]


@pytest.mark.parametrize("name", [name for name in SAVED_OPTIONS if name in READING_VALUES])
def test_reading_options_survive_merge_and_update(name):
    source, options = "x.npy", {name: READING_VALUES[name]}
    if name == "variable":
        import h5py

        with h5py.File(source := "x.h5", "w") as file:
            file["x"], file["y"] = X, X + 1
    elif name == "csv_options":
        pd.DataFrame(X, columns=list("abc")).to_csv(source := "x.csv", index=False)
    parts = [sp.accumulate(source, rows=slice(start, start + 10), **options) for start in (0, 10)]
    sp.save(sp.pca(sp.merge(parts)), "model.npz")
    model = sp.update("model.npz", source)
    assert (model.count, model.moments.settings) == (40, replace(Settings(), **options))


@pytest.mark.parametrize(
    "name",
    sorted(
        get_declarations(Options).keys()
        - {"columns", "exclude", "keep", "workers", "memory", "device"}
        - {"storage_options", "progress"}
    ),
)
def test_reading_option_is_refused_with_a_state(name):
    sp.save(model := sp.pca(X), "model.npz")
    for state in model, model.moments, "model.npz":
        with pytest.raises(sp.StreamPCAError, match=f"{name} applies"):
            sp.pca(state, **{name: READING_VALUES[name]})


def test_variable_is_refused_without_named_arrays():
    frame = pd.DataFrame(X, columns=list("abc"))
    frame.to_parquet("x.parquet")
    model = sp.update("model.npz", "x.npy")
    for source in X, [X, X], frame, "x.npy", "x.parquet", da.from_array(X):
        for call in sp.accumulate, sp.pca, model.transform, model.odd_rows:
            with pytest.raises(sp.StreamPCAError, match="variable='a' selects"):
                call(source, variable="a")
    with pytest.raises(sp.StreamPCAError, match="variable='a' selects"):
        sp.update("model.npz", "x.npy", variable="a", verify=True)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sp.accumulate(X, checkpoint_every=1), "only with checkpoint"),
        (lambda: sp.pca(sp.accumulate(X), device="tpu"), "device must be"),
        (lambda: sp.write_report(sp.pca(X), "r.html", rows=slice(5)), "only if a source"),
        (lambda: sp.plot_scores(sp.pca(X), "x.npy", checkpoint="c.npz"), "checkpoint does not"),
        (lambda: sp.Accumulator(sample_dims=1).update(pd.DataFrame(X)), "sample_dims"),
        (lambda: sp.Accumulator(sample_dims=1).update(scipy.sparse.csr_array(X)), "sample_dims"),
        (lambda: compute_statistic(X, ScatterStatistic(Settings()), missing="drop"), "missing"),
    ],
)
def test_option_without_effect_is_refused(call, message):
    with pytest.raises(sp.StreamPCAError, match=message):
        call()


def test_interval_requires_watch():
    assert "only with --watch" in invoke_cli("update m.npz x.npy --interval 1").stderr
