import numpy as np
import pytest

import streampca as sp
from streampca.options.csv import CsvOptions
from streampca.sources.csv import source as csv_source


@pytest.mark.parametrize(
    ("csv_options", "message"),
    [
        ({"sep": ";"}, "no key 'sep'"),
        ({"delimiter": ";;"}, "one ASCII character"),
        ({"header": 0}, "True or False"),
        ({"header": None}, "True or False"),
        ({"skip_rows": -1}, "number of lines"),
        ({"encoding": "base64"}, "text encoding"),
        ({"null_values": [None]}, "list of strings"),
        ({"delimiter": ",", "decimal": ","}, "must differ"),
        ({"delimiter": ";"}, "applies to CSV files"),
    ],
)
def test_invalid_csv_options_are_refused(csv_options, message):
    with pytest.raises(sp.StreamPCAError, match=message):
        sp.accumulate(np.eye(3), csv_options=csv_options)


def test_saved_csv_options_reach_the_reader(tmp_path, monkeypatch):
    received, open_file = [], csv_source.open_file

    def record_request(file, request):
        received.append(request.csv_options)
        return open_file(file, request)

    monkeypatch.setattr(csv_source, "open_file", record_request)
    state, paths = tmp_path / "model.npz", [tmp_path / "a.csv", tmp_path / "b.csv"]
    for index, path in enumerate(paths):
        path.write_text(f"a;b\n{index};2\n3;5\n")
    sp.update(state, paths[0], csv_options={"delimiter": ";", "null_values": [-999]})
    model = sp.update(state, paths[1])
    model.transform(paths[0])
    assert set(received) == {CsvOptions(delimiter=";", null_values=("-999",))}
    model.transform(paths[0], csv_options={})
    assert received[-1] == CsvOptions()
    with pytest.raises(sp.StreamPCAError, match="cannot switch to csv_options"):
        sp.update(state, paths[1], csv_options={"delimiter": ";"})
