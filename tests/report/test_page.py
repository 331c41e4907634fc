import base64
import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

import streampca as sp
from tests.helpers import drop_scatter_matrix, invoke_cli, run_cli
from tests.report.special_names import MODEL, TABLE


@pytest.fixture(scope="module")
def report_path(tmp_path_factory):
    sp.write_report(MODEL, path := tmp_path_factory.mktemp("page") / "r.html", TABLE, title="<b>")
    return path


def test_report_is_self_contained_and_escapes_names(report_path):
    html = report_path.read_text("utf-8")
    assert not re.search(r"<script|<b>|https?:|(src|href)=\"(?!data:)", html)
    images = re.findall(r"base64,([^\"]+)", html)
    assert len(images) == 6
    texts = set(ElementTree.fromstring(base64.b64decode(images[-1])).itertext())
    assert {"$x$", "=1+1"} <= texts


@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not on PATH")
def test_report_renders_in_chromium(report_path, tmp_path):
    from matplotlib.image import imread

    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
    flags += ["--disable-background-networking", "--disable-component-update"]
    flags += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    flags += ["--window-size=1300,1400", "--dump-dom"]
    flags += [f"--user-data-dir={tmp_path / 'profile'}", f"--screenshot={tmp_path / 'page.png'}"]
    dom = subprocess.run(
        ["chromium", *flags, report_path.as_uri()],
        capture_output=True,
        text=True,
        timeout=50,
        check=True,
    ).stdout
    assert "<title>&lt;b&gt;</title>" in dom
    assert "&lt;script&gt;document.title=1" in dom
    pixels = imread(tmp_path / "page.png")[..., :3]
    # The screenshot contains the bar color only if the images were rendered.
    assert (np.abs(pixels * 255 - [0x21, 0x66, 0xAC]).max(axis=2) < 2).sum() > 5000


def test_model_without_moments_omits_only_matrices():
    sp.save(replace(drop_scatter_matrix(MODEL), passes=7, residuals=np.full(3, 2e-11)), "w.npz")
    assert "Solver: krylov, 7 passes, largest residual 2.0e-11" in run_cli("info w.npz")
    assert run_cli("info w.npz --json")["residuals"] == [2e-11] * 3
    assert "stores no moments" in invoke_cli("export w.npz covariance -o c.csv").stderr
    run_cli("report w.npz -o r.html")
    assert "computes no correlation" in Path("r.html").read_text("utf-8")


@pytest.mark.parametrize(
    ("module", "command", "extra"),
    [
        ("jinja2", "report m.npz -o r.html", "plot"),
        ("matplotlib.style", "report m.npz -o r.html", "plot"),
        ("pyarrow", "export m.npz mean -o m.parquet", "tables"),
    ],
)
def test_missing_extra_is_named_in_error(module, command, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    assert f"streampca[{extra}]" in invoke_cli(command).stderr
    assert os.listdir() == ["m.npz"]
