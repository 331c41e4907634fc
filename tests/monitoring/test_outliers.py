import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import streampca as sp
from tests.helpers import (
    drop_scatter_matrix,
    invoke_cli,
    measure_peak_bytes,
    run_cli,
    snapshot_directory,
)
from tests.monitoring.sensor_data import MODEL, TRAINING_ROWS, create_sensor_rows, list_outliers


@pytest.mark.parametrize(
    "model", [MODEL, sp.pca(TRAINING_ROWS), sp.pca(TRAINING_ROWS, 3, standardize=True)]
)
def test_in_range_fault_is_attributed_to_its_feature(model):
    x = create_sensor_rows(1000, 2)
    for column in range(10):
        x[90 * column + 1, column] += 2
    expected = [(90 * column + 1, str(column)) for column in range(10)]
    assert list_outliers(model.odd_rows(x)) == expected
    assert list_outliers(model.odd_rows(iter(np.split(x, 4)))) == expected
    assert list_outliers(model.odd_rows(sparse.csr_array(x), rows=slice(1, None, 2))) == expected


@pytest.mark.parametrize("solver", ["gram", "krylov"])
def test_wide_solver_model_detects_outliers(solver):
    model, x = (
        sp.pca(create_sensor_rows(80, 1, 400), 3, solver=solver),
        create_sensor_rows(500, 2, 400),
    )
    x[7, 4] += 5 if solver == "gram" else 30
    assert list_outliers(model.odd_rows(x)) == [(7, "4")]


def test_outliers_in_constant_dependent_and_tiny_columns_are_detected():
    def create_frame(x):
        extra = {"flag": 0.1, "sum": x[:, 0] + x[:, 1], "tiny": 1e-9 * x[:, 9], "empty": np.nan}
        return pd.DataFrame({"a": x[:, 0], "b": x[:, 1], "c": x[:, 2], **extra})

    model, new_rows = (
        sp.pca(create_frame(TRAINING_ROWS), 2),
        create_frame(create_sensor_rows(300, 3)),
    )
    assert not model.odd_rows(new_rows).n_odd
    new_rows.loc[5, "flag"] += 1e-9
    new_rows.loc[6, "tiny"] += 1e-7
    new_rows.loc[7, "sum"] += 1e-3
    rows = sorted(model.odd_rows(new_rows).rows, key=lambda outlier: outlier.row)
    assert [outlier.row for outlier in rows] == [5, 6, 7]
    assert (rows[0].causes, rows[0].blame[0].feature) == (("constant",), "flag")
    assert rows[1].blame[0].feature == "tiny"
    assert {contribution.feature for contribution in rows[2].blame} == {"a", "b", "sum"}


@pytest.mark.parametrize("model", [MODEL, drop_scatter_matrix(sp.pca(TRAINING_ROWS, 3))])
def test_missing_values_follow_policy(model):
    x = create_sensor_rows(500, 4)
    x[::5, 2], x[10, 6], x[11, 6] = np.nan, 99, 99
    for policy in "error", "drop_columns":
        with pytest.raises(sp.StreamPCAError, match="NaN at row 0, column 2"):
            model.odd_rows(x, missing=policy)
    report = model.odd_rows(x, missing="drop")
    assert (list_outliers(report), report.count, report.skipped) == ([(11, "6")], 400, 100)
    assert np.isnan(model.monitor(x, missing="drop")[::5]).all()
    assert list_outliers(model.odd_rows(x, missing="mean")) == [(10, "6"), (11, "6")]


def test_imputed_fit_has_no_false_positives_on_complete_rows():
    incomplete_rows, new_rows = TRAINING_ROWS.copy(), create_sensor_rows(20_000, 4)
    incomplete_rows[np.random.default_rng(0).random(incomplete_rows.shape) < 0.6] = np.nan
    new_rows[9, 1] += 100
    assert list_outliers(sp.pca(incomplete_rows, 3, missing="mean").odd_rows(new_rows)) == [
        (9, "1")
    ]


def test_degenerate_models_detect_outliers_or_raise():
    assert list_outliers(sp.pca([[1, 2]] * 3).odd_rows([[1, 2], [1, 3]])) == [(1, "1")]
    assert list_outliers(sp.pca(TRAINING_ROWS[:, :1]).odd_rows([[50], [99]])) == [(1, "0")]
    with pytest.raises(sp.StreamPCAError, match="too few rows"):
        sp.pca(TRAINING_ROWS[:2], center=False).odd_rows(TRAINING_ROWS)


def test_peak_memory_is_independent_of_outlier_count():
    def measure_peak(n):
        np.save("x.npy", create_sensor_rows(n) + 5)
        return measure_peak_bytes(
            lambda: results.append(MODEL.odd_rows("x.npy", most=5, memory="12MB"))
        )

    results = []
    MODEL.odd_rows(TRAINING_ROWS, workers=2)  # Excludes imports from the measured peak.
    assert measure_peak(30_000) < 12e6
    assert (results[-1].n_odd, len(results[-1].rows)) == (30_000, 5)


def test_score_command_lists_outliers_and_modifies_no_files():
    x = create_sensor_rows(300, 5)
    np.save("a.npy", x)
    x[212, 3] -= 9
    np.save("b.npy", x)
    before = snapshot_directory(Path())
    assert "Scored 300 rows: 0 outliers" in run_cli("score m.npz a.npy")
    result = invoke_cli("score m.npz a.npy b.npy")
    assert result.exit_code == 3
    assert result.stdout.startswith("b.npy row 212: column 3 -")
    output = json.loads(invoke_cli("score m.npz a.npy b.npy --alpha 0.1 --top 2 --json").stdout)
    assert (output["count"], len(output["odd_rows"])) == (600, 2)
    assert output["n_odd"] > 2
    first = output["odd_rows"][0]
    assert (first["source"], first["row"], first["blame"][0]["feature"]) == ("b.npy", 212, "3")
    assert snapshot_directory(Path()) == before
