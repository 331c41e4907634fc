import re
from xml.etree import ElementTree

import numpy as np
import pytest

import streampca as sp
from streampca.cli.summary import format_summary_text
from tests.report.special_names import MODEL, NAMES, TABLE


def test_summary_lists_included_and_excluded_data():
    table = TABLE.copy()
    table.iloc[:7, 1] = np.nan
    model = sp.pca(table, 2, missing="drop", preprocess="log1p")
    text = format_summary_text(model)
    for line in (
        f"Columns used: {NAMES[0]}, $x$, =1+1, 温度",
        "Columns not used: site",
        "Left out, missing values: empty",
        "Left out: 7 rows",
        "Preprocessing: log1p",
        "Solver: scatter, 1 pass",
    ):
        assert line in text
    assert "\x1b" not in text
    assert re.search(
        r"100.00%  #1 \+0.8, #0 \+0.6\n", format_summary_text(sp.pca([[0, 0], [3, 4]], 1))
    )


@pytest.mark.parametrize("value", [MODEL, MODEL.moments])
def test_notebook_html_is_escaped(value):
    html = value._repr_html_()
    assert "<script" not in html
    assert NAMES[0] in "".join(ElementTree.fromstring(html).itertext())
    assert "0 rows" in sp.Moments()._repr_html_()
