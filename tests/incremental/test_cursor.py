import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import zarr

import streampca as sp
from tests.helpers import invoke_cli, snapshot_directory, write_zarr
from tests.monitoring.sensor_data import MODEL, TRAINING_ROWS, create_sensor_rows, list_outliers

pytestmark = pytest.mark.usefixtures("disable_settle_delay")


@pytest.fixture(autouse=True)
def save_model_in_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sp.save(MODEL, "m.npz")


def score_new_rows(source="x.zarr", **options):
    report = MODEL.odd_rows(source, since="cursor.npz", **options)
    return report.count, [row for row, _ in list_outliers(report)]


def test_cursor_scores_each_row_once_and_defers_incomplete_append():
    x = create_sensor_rows(400, 6)
    x[[20, 150, 390], 1] += 9
    write_zarr("x.zarr", x[:100], (64, 5))
    assert [score_new_rows(), score_new_rows()] == [(100, [20]), (0, [])]
    array = zarr.open_array("x.zarr")
    array.resize((300, 10))
    array[100:300, :5] = x[100:300, :5]
    result = invoke_cli("score m.npz x.zarr --since cursor.npz")
    assert (result.exit_code, result.stdout) == (0, "No new rows.\n")
    assert "Deferred to the next run" in result.stderr
    array[100:200] = x[100:200]
    assert score_new_rows() == (100, [150])
    array[200:300] = x[200:300]
    array.append(x[300:])
    shutil.move("x.zarr", "moved.zarr")
    assert [score_new_rows("moved.zarr"), score_new_rows("moved.zarr")] == [(200, [390]), (0, [])]
    zarr.open_array("moved.zarr")[:10] = 1
    with pytest.raises(sp.StreamPCAError, match="rewritten"):
        score_new_rows("moved.zarr")


def test_cursor_tracks_directory_and_does_not_advance_on_error():
    Path("days").mkdir()
    x = create_sensor_rows(200, 7)
    x[150, 0], x[160, 5] = 99, np.nan
    assert score_new_rows("days") == (0, [])
    np.save("days/1.npy", x[:100])
    assert score_new_rows("days") == (100, [])
    np.save("days/2.npy", x[100:])
    before = snapshot_directory(Path())
    with pytest.raises(sp.StreamPCAError, match="2.npy has NaN at row 60"):
        score_new_rows("days")
    assert snapshot_directory(Path()) == before
    assert [score_new_rows("days", missing="drop"), score_new_rows("days")] == [(99, [50]), (0, [])]


def test_cursor_aligns_growing_csv_by_column_name():
    names, x = list("abcdefghij"), create_sensor_rows(200, 7)
    x[150, 2] = 99
    model = sp.pca(pd.DataFrame(TRAINING_ROWS, columns=names), 3)
    text = pd.DataFrame(x, columns=names)[names[::-1]].assign(site="north").to_csv(index=False)
    split_index, reports = text.index("\n", len(text) // 2) + 25, []
    for part in text[:split_index], text[split_index:], "":
        with open("log.csv", "a") as file:
            file.write(part)
        reports.append(model.odd_rows("log.csv", since="cursor.npz"))
    assert [list_outliers(report) for report in reports] == [[], [(150, "c")], []]
    assert sum(report.count for report in reports) == 200


def test_unwritten_rows_are_rejected_or_skipped():
    x = create_sensor_rows(200, 8)
    x[70:80] = 0
    write_zarr("x.zarr", x)
    with pytest.raises(sp.StreamPCAError, match="only the fill value.*rows 70:80"):
        score_new_rows()
    assert score_new_rows(absent="skip") == (190, [])
    assert sp.pca("x.zarr", 3).odd_rows("x.zarr", since="other.npz").count == 200
