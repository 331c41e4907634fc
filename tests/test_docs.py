"""The examples in the README and the manual run, links resolve, and the reference is complete."""

import os
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

import streampca as sp
from streampca.cli.commands import main
from streampca.options import FitKeywords

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
CODE_BLOCK = re.compile(r"(<!-- not run: .*-->\n)?```(python|console)\n((?s:.*?))```")


def find_examples(page):
    return [(kind, text) for skip, kind, text in CODE_BLOCK.findall(page.read_text()) if not skip]


@pytest.mark.parametrize("page", [p for p in PAGES if find_examples(p)], ids=lambda page: page.name)
def test_doc_examples_run(page, tmp_path, monkeypatch):
    if "import torch" in page.read_text() and not find_spec("torch"):
        pytest.skip("needs PyTorch")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    shell, namespace = f'set -e; streampca() {{ "{sys.executable}" -m streampca "$@"; }}\n', {}
    for kind, text in find_examples(page):
        if kind == "python":
            exec(text, namespace)
            continue
        commands = "\n".join(re.findall(r"^\$ (.*)", text, re.MULTILINE))
        process = subprocess.run(["bash", "-c", shell + commands], capture_output=True, text=True)
        assert (process.returncode, "Error" in process.stderr) == (0, False), process.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_doc_links_resolve(page):
    for target, anchor in re.findall(r"\]\(([\w./-]+)#?([\w-]*)\)", page.read_text()):
        assert (page.parent / target).exists()
        if anchor:
            assert f"# {anchor.replace('-', ' ')}\n" in (page.parent / target).read_text().lower()


def test_reference_lists_every_public_name():
    text = (ROOT / "docs" / "reference.md").read_text()
    names = [
        *sp.__all__,
        *FitKeywords.__optional_keys__,
        *(f"streampca {c}" for c in main.commands),
    ]
    assert [name for name in names if f"`{name}" not in text] == ["__version__"]
