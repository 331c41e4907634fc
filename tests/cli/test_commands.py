import os
import re
import subprocess
import sys

import numpy as np
import pytest
import zarr

import streampca as sp
from tests.helpers import (
    COMMAND,
    assert_moments_match,
    create_rows,
    invoke_cli,
    run_cli,
    snapshot_directory,
    write_zarr,
)

X = create_rows(dtype="f4")


@pytest.fixture(autouse=True)
def create_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_zarr(tmp_path / "x.zarr", X)


def test_fit_info_and_transform():
    text, model = run_cli("fit x.zarr -k 2 -o m.npz"), sp.pca(X, 2)
    for fragment in (
        "500 rows, 6 features",
        f"{model.variances[1] ** 0.5:.8g}",
        "by N (",
        "--ddof 1",
    ):
        assert fragment in text
    assert run_cli("info m.npz") == text
    summary = run_cli("info m.npz --json")
    assert [summary[key] for key in ("count", "n_features", "feature_names", "ddof")] == [
        500,
        6,
        None,
        0,
    ]
    np.testing.assert_allclose(summary["variances"], model.variances, rtol=1e-14)
    np.testing.assert_allclose(summary["variance_ratio"], model.variance_ratio, rtol=1e-14)
    run_cli("transform m.npz x.zarr -o s.zarr")
    scores = zarr.open_array("s.zarr")[...]
    assert scores.dtype == "f4"
    np.testing.assert_allclose(scores, model.transform(X), atol=1e-6)


def test_flags_match_keyword_options():
    np.save("w.npy", np.arange(500))
    summary = run_cli(
        "fit x.zarr -k 0.9 --standardize --ddof 1 --rows 10:400:2 --columns 0,2:6 --exclude 3 "
        "--weights w.npy --workers 2 --memory 50MB --json"
    )
    options = {"rows": slice(10, 400, 2), "columns": [0, 2, 4, 5], "weights": np.arange(500)}
    expected = sp.pca(X, 0.9, standardize=True, ddof=1, **options)
    np.testing.assert_allclose(summary["variances"], expected.variances, rtol=1e-13)


def test_fit_reuses_saved_solving_options():
    run_cli("fit x.zarr -k 2 --standardize -o m.npz")
    summary = run_cli("fit m.npz -k 4 --json")
    np.testing.assert_allclose(summary["variances"], sp.pca(X, 4, standardize=True).variances)
    assert not run_cli("fit m.npz --no-standardize --json")["standardize"]


def test_parts_are_fitted_and_merged():
    for index in range(3):
        run_cli(f"fit x.zarr --part {index}/3 -o p{index}.npz")
    assert re.search("part 1/3.*--allow-gaps", invoke_cli("merge p0.npz p2.npz -o all.npz").stderr)
    assert run_cli("merge p0.npz p2.npz -o some.npz --allow-gaps --json")["gaps"][0] == "part 1/3"
    run_cli("merge p0.npz p1.npz p2.npz -o all.npz")
    assert_moments_match(sp.load("all.npz"), X)
    assert len(run_cli("merge some.npz p1.npz -k 2 -o model.npz --json")["variances"]) == 2


@pytest.mark.usefixtures("disable_settle_delay")
def test_update_adds_rows_and_defers_unwritten_rows():
    assert "Added 500 new rows" in run_cli("update m.npz x.zarr -k 2 --window 450")
    zarr.open_array("x.zarr").resize((520, 6))
    result = invoke_cli("update m.npz x.zarr")
    assert "No new rows" in result.stdout
    assert "Deferred to the next run" in result.stderr
    assert_moments_match(sp.load("m.npz"), X[50:])


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("fit typo.zarr -o new.npz", "typo.zarr does not exist"),
        ("fit x.zarr -k 7 -o m.npz", "-k 7 is more than"),
        ("fit x.zarr -k ten", "a count such as 10"),
        ("fit x.zarr --rows 5", "START:STOP"),
        ("fit x.zarr --wrkers 2", "--workers"),
        ("fit x.zarr --memory 1kB", "limit is 1 kB"),
        ("fit x.zarr --part 1/2", "needs -o"),
        ("fit x.zarr -o x.zarr", "also an input"),
        ("fit x.zarr -o nowhere/m.npz", "does not exist"),
        ("fit x.zarr -o run.npz --checkpoint run.npz", "also an input"),
        ("fit m.npz -o m.npz", "also an input"),
        ("fit m.npz x.zarr", "one saved state"),
        ("fit absent_chunk.zarr -o m.npz", "c/1/0.*--absent fill.*--absent skip"),
        ("fit nan.npy -o m.npz", "NaN at row 0, column 0.*--missing drop"),
        ("fit notes.doc", "unsupported file type"),
        ("fit nope://x.zarr", "nope"),
        ("fit", "SOURCE"),
        ("fitt", "No such command"),
        ("info notes.doc", "not a streampca state"),
        ("info x.zarr", "x.zarr"),
        ("merge m.npz m.npz -o all.npz", "overlap"),
        ("merge m.npz part.npz -o m.npz", "also an input"),
        ("transform part.npz x.zarr -o s.npy", "not a model"),
        ("transform m.npz nan.npy -o s.npy", "NaN"),
        ("transform m.npz x.zarr -o x.zarr", "also an input"),
        ("score part.npz x.zarr", "not a model"),
        ("score m.npz nan.npy --since new.npz", "NaN"),
        ("score m.npz x.zarr --since m.npz", "not a cursor"),
        ("score m.npz x.zarr --since x.zarr/c.npz", "also an input"),
        ("score m.npz x.zarr --alpha 2", "between 0 and 1"),
        ("compare m.npz m.npz -k 7", "-k 7 is more than"),
        ("export m.npz projection -o m.npz", "also an input"),
        ("export m.npz mean -o mean.xls", ".csv, .parquet"),
        ("export m.npz mean --ddof 1 -o mean.csv", "apply to covariance"),
        ("export m.npz covariance --shrinkage some -o c.csv", "--shrinkage"),
        ("export part.npz components -o c.csv", "not a model"),
        ("report m.npz nan.npy -o nan.npy", "also an input"),
        ("report m.npz nan.npy -o r.html", "NaN"),
        ("update notes.doc x.zarr", "not a streampca state"),
        ("update new.npz typo.zarr --watch", "does not exist"),
    ],
)
def test_error_prints_one_line_and_modifies_no_file(command_line, message, tmp_path):
    run_cli("fit x.zarr -o m.npz"), run_cli("fit x.zarr --part 0/2 -o part.npz")
    (write_zarr(tmp_path / "absent_chunk.zarr", X) / "c/1/0").unlink()
    np.save("nan.npy", np.r_[X[:1] * np.nan, X])
    (tmp_path / "notes.doc").write_text("hello")
    before, result = snapshot_directory(tmp_path), invoke_cli(command_line)
    assert result.exit_code in (1, 2)
    assert not result.stdout
    assert re.fullmatch(f"Error: .*{message}.*\n", result.stderr)
    assert snapshot_directory(tmp_path) == before


def test_demo_matches_exact_solution(tmp_path):
    before, environment = snapshot_directory(tmp_path), os.environ | {"TMPDIR": str(tmp_path)}
    text = subprocess.check_output([*COMMAND, "demo"], text=True, env=environment)
    errors = re.findall(r"^  (?:variances|components) +(\S+)", text, re.MULTILINE)
    assert [float(error) < 1e-13 for error in errors] == [True, True]
    assert snapshot_directory(tmp_path) == before


def test_cli_import_loads_no_numerical_library():
    code = "import streampca.cli, sys; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"numpy", "scipy", "dask", "zarr", "sklearn"} & set(loaded)


@pytest.mark.parametrize(
    ("flag", "first", "second"),
    [("--exclude", "0", "2"), ("--columns", "0:2", "3"), ("--preprocess", "l2", "normalize_total")],
)
def test_repeated_flag_extends_list(flag, first, second):
    np.save("x.npy", np.abs(X))
    both = run_cli(f"fit x.npy {flag} {first},{second} --json")
    assert run_cli(f"fit x.npy {flag} {first} {flag} {second} --json") == both
    assert run_cli(f"fit x.npy {flag} {second} --json") != both


def test_keep_can_be_repeated(tmp_path):
    (tmp_path / "t.csv").write_text("id,site,a\nx,north,1\ny,south,2\n")
    run_cli("fit t.csv -o m.npz")
    run_cli("transform m.npz t.csv -o s.csv --keep id --keep site")
    assert (tmp_path / "s.csv").read_text().startswith('"id","site","PC1"')


@pytest.mark.parametrize(
    ("argument", "expected_names"),
    [
        ("2", ["1", "2020", "x, y"]),
        ("2020,0", ["2", "x, y"]),
        ("2:3", ["1", "2", "x, y"]),
        ("""'1, "x, y"'""", ["2", "2020"]),
    ],
)
def test_columns_named_by_numbers_or_with_commas(argument, expected_names, tmp_path):
    (tmp_path / "t.csv").write_text('1,2,2020,"x, y"\n1.5,2.5,3.5,4.5\n2.5,1.5,0.5,7.5\n')
    assert run_cli(f"fit t.csv --exclude {argument} --json")["feature_names"] == expected_names


@pytest.mark.parametrize("name", ["scores.parquet", "eofs.nc", "scores.zarr"])
def test_state_output_with_data_suffix_is_rejected(name):
    result = invoke_cli(f"fit x.zarr -o {name}")
    assert result.exit_code == 1
    assert "streampca transform" in result.stderr
    assert not os.path.exists(name)
