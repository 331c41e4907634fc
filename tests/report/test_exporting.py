import csv
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import streampca as sp
from tests.helpers import run_cli
from tests.report.special_names import MODEL, NAMES, X


@pytest.mark.parametrize(
    ("what", "expected"),
    [
        ("mean", MODEL.mean),
        ("covariance", MODEL.moments.covariance(1)),
        ("covariance --ddof 0 --shrinkage oas", MODEL.moments.covariance(shrinkage="oas")),
        ("correlation", MODEL.moments.correlation()),
        ("scatter", MODEL.moments.scatter),
        ("precision", MODEL.moments.precision(1)),
        ("components", MODEL.components),
        ("variances", MODEL.variances),
    ],
)
def test_export_preserves_full_precision(what, expected):
    for suffix in "npy", "csv", "parquet":
        run_cli(f"export m.npz {what} -o out.{suffix}")
    assert_array_equal(np.load("out.npy"), expected)
    text = pd.read_csv("out.csv", dtype=object)
    for table in text, pd.read_parquet("out.parquet"):
        values = table.iloc[:, 1:].to_numpy().astype(float).T
        assert_array_equal(values[0] if expected.ndim == 1 else values, expected)
    assert what == "variances" or list(table["feature"]) == MODEL.feature_names


def test_csv_export_escapes_formula_names():
    run_cli("export m.npz covariance -o out.csv")
    rows = list(csv.reader(Path("out.csv").read_text("utf-8").splitlines()))
    assert rows[0][1:5] == [row[0] for row in rows[1:5]] == [*NAMES[:2], "'=1+1", NAMES[3]]


@pytest.mark.parametrize(
    "pca_options",
    [{"whiten": True, "standardize": True}, {"center": False, "feature_weights": [1, 2, 0, 3]}],
)
def test_exported_projection_reproduces_transform(pca_options):
    model = sp.pca(X, 2, **pca_options)
    sp.export(model, "projection", "p.npz"), sp.export(model, "projection", "p.csv")
    table = pd.read_csv("p.csv", index_col=0)
    with np.load("p.npz") as saved:
        for center, matrix in (saved["centre"], saved["matrix"]), (table.pop("centre"), table):
            scores = (X - np.array(center)) @ np.array(matrix)
            assert_allclose(scores, model.transform(X), rtol=1e-12, atol=1e-12)


def test_export_and_report_accept_model_path():
    sp.export("m.npz", "components", "c.npy")
    assert_array_equal(np.load("c.npy"), MODEL.components)
    sp.write_report(Path("m.npz"), "r.html")
    assert "300 rows" in Path("r.html").read_text()
    with pytest.raises(sp.StreamPCAError, match="also an input"):
        sp.export("m.npz", "projection", "m.npz")
