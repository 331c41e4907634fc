"""Each benchmark suite runs at a small scale, and streampca's results in it are accurate."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import measurement
from benchmarks.__main__ import SUITES, main

# These start servers or test the measuring process. The others skip Python's startup time.
ISOLATED_SUITES = "offset", "s3", "cluster"


@pytest.mark.parametrize("suite", SUITES)
def test_suite_prints_table_with_small_errors(suite, monkeypatch, capsys):
    arguments = [suite, "--scale", "0.001", "--peer", "none"]
    monkeypatch.chdir(Path(__file__).parents[1])
    if suite in ISOLATED_SUITES:
        output = subprocess.check_output(
            [sys.executable, "-m", "benchmarks", *arguments], text=True
        )
    else:
        monkeypatch.setattr(
            measurement, "run_in_subprocess", lambda job, _: measurement.time_job(*job)
        )
        main(arguments, standalone_mode=False)
        output = capsys.readouterr().out
    if "finds no CUDA device" in output:
        pytest.skip("needs a CUDA device")
    assert re.search(r"^\|---.*\n\| .*\d", output, re.MULTILINE)
    assert all(float(error) < 1e-5 for error in re.findall(r"MB, (\de[+-]\d+)", output))
