"""Every static copy of an option's name, type or default equals its declaration."""

import inspect
import json
import re
from collections.abc import Mapping
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any, get_args

import click
import numpy as np
import pytest
from sklearn.decomposition import PCA, IncrementalPCA

import streampca as sp
from streampca.cli import main
from streampca.decomposition.pca_options import PCAOptions
from streampca.decomposition.solvers.selection import SOLVERS
from streampca.options import (
    DECLARATIONS,
    ApplyKeywords,
    FitKeywords,
    Options,
    ReadingOptions,
    RunKeywords,
    RunningOptions,
    SolvingOptions,
    TransformKeywords,
    UpdateOptions,
    WindowOptions,
    get_declarations,
    parse_options,
)
from streampca.stats.settings import Settings

RUNNING, READING, SOLVING, WINDOW, UPDATING = (
    set(get_declarations(cls))
    for cls in (RunningOptions, ReadingOptions, SolvingOptions, WindowOptions, UpdateOptions)
)
REFERENCE = (Path(__file__).parents[2] / "docs" / "reference.md").read_text()
X = np.arange(12.0).reshape(4, 3) ** 2


def get_defaults(function):
    parameters = inspect.signature(function).parameters.values()
    return {item.name: item.default for item in parameters if item.default is not item.empty}


def get_declared_defaults(names):
    return {name: DECLARATIONS[name].default for name in names}


@pytest.mark.parametrize(
    ("keyword_type", "names"),
    [
        (RunKeywords, RUNNING),
        (TransformKeywords, RUNNING | {"columns", "keep"}),
        (ApplyKeywords, RUNNING | {"columns"}),
        (FitKeywords, RUNNING | READING),
    ],
)
def test_keyword_types_match_declarations(keyword_type, names):
    expected = {name: DECLARATIONS[name].annotation for name in names}
    # A size such as "2GB" is parsed to a number of bytes.
    expected["memory"] |= str
    expected["csv_options"] = Mapping[str, Any] | None
    assert keyword_type.__annotations__ == expected


def test_every_keyword_option_has_a_keyword_type():
    assert {field.name for field in fields(Options)} == (
        FitKeywords.__optional_keys__ | TransformKeywords.__optional_keys__
    )


def test_function_signatures_match_declarations():
    # None keeps the saved value.
    assert get_defaults(sp.pca) == dict.fromkeys(SOLVING) | get_declared_defaults(["solver"])
    assert get_defaults(sp.update) == dict.fromkeys(SOLVING | WINDOW | UPDATING)
    expected = get_declared_defaults(WINDOW | {"precision", "missing"})
    assert get_defaults(sp.Accumulator) == expected | {
        "mask": False,
        "preprocess": (),
        "sample_dims": None,
    }
    assert DECLARATIONS["solver"].choices == ("auto", *SOLVERS)


@pytest.mark.parametrize("function", [sp.pca, sp.update, sp.StreamingPCA])
def test_parameter_types_match_declarations(function):
    def get_types(annotation):
        return set(get_args(annotation | None)) - {type(None)}

    for name, parameter in inspect.signature(function).parameters.items():
        if name in DECLARATIONS and name not in ("memory", "csv_options"):
            assert get_types(parameter.annotation) == get_types(DECLARATIONS[name].annotation), name


def test_estimator_parameters_match_declarations():
    # These describe one call or one source, whereas a parameter applies to every call.
    per_call = {"rows", "part", "weights", "keep", "checkpoint", "checkpoint_every"} | UPDATING
    expected = get_declared_defaults(DECLARATIONS.keys() - per_call) | {"ddof": 1}
    ignored = {*PCA().get_params(), *IncrementalPCA().get_params()} - DECLARATIONS.keys()
    parameters = sp.StreamingPCA().get_params()
    assert {name: value for name, value in parameters.items() if name not in ignored} == expected


def test_state_file_stores_the_saved_options(tmp_path):
    sp.save(sp.pca(X), tmp_path / "model.npz")
    with np.load(tmp_path / "model.npz") as arrays:
        header = json.loads(arrays["header"].tobytes())
    optional = {"csv_options": None, "allow_duplicate_times": False}
    stored = optional | header["settings"] | header["details"]["recipe"]
    expected = get_declared_defaults(name for name in DECLARATIONS if DECLARATIONS[name].is_saved)
    # The state also records the origin of its weights, and whether empty columns are masked.
    assert stored == expected | {"preprocess": [], "weights": None, "mask": True}


@pytest.mark.parametrize(
    ("command", "names"),
    [
        ("fit", SOLVING | READING | RUNNING | {"solver"}),
        ("update", SOLVING | WINDOW | UPDATING | (READING - {"part"}) | RUNNING),
        ("merge", SOLVING | {"allow_duplicate_times", "storage_options"}),
        ("transform", RUNNING | {"columns", "keep"}),
        ("score", RUNNING | {"columns"}),
        ("report", RUNNING | {"columns"}),
    ],
)
def test_flags_match_declarations(command, names):
    flags = {flag.name: flag for flag in main.commands[command].params if flag.name in DECLARATIONS}
    assert flags.keys() == names
    for name, flag in flags.items():
        assert flag.opts[-1] == "--" + {"client": "scheduler"}.get(name, name.replace("_", "-"))
        assert flag.help.startswith(DECLARATIONS[name].help)
        choices = flag.type.choices if isinstance(flag.type, click.Choice) else ()
        assert tuple(choices) == DECLARATIONS[name].choices


def format_reference_default(option):
    if isinstance(option.default, str):
        return f'`"{option.default}"`'
    if isinstance(option.default, float):
        return f"{option.default:g}"
    return option.default_text or ("none" if option.default is None else str(option.default))


@pytest.mark.parametrize(
    ("heading", "names"),
    [
        ("Solving", SOLVING | {"solver"}),
        ("Reading", READING),
        ("Running", RUNNING),
        ("Windows", WINDOW),
        ("Changes", UPDATING),
        ("Output", {"keep"}),
    ],
)
def test_reference_page_matches_declarations(heading, names):
    section = REFERENCE.split(f"### {heading}:")[1].split("\n#")[0]
    rows = re.findall(r"^\| `(\w+)`[^|]*\| (.*?) \| (.*) \|$", section, re.MULTILINE)
    assert sorted(name for name, _, _ in rows) == sorted(names)
    for name, default, meaning in rows:
        assert default == format_reference_default(DECLARATIONS[name])
        for choice in DECLARATIONS[name].choices:
            assert f'`"{choice}"`' in default + meaning


def test_docstrings_contain_the_declared_help():
    text = " ".join(f"{sp.accumulate.__doc__} {sp.pca.__doc__} {sp.update.__doc__}".split())
    assert [name for name, option in DECLARATIONS.items() if option.help not in text] == ["keep"]


INVALID_VALUES = {
    "sample_dims": 1.5,
    "csv_options": ";",
    "allow_duplicate_times": "yes",
    "missing": "zero",
    "absent": "zero",
    "precision": "half",
    "workers": 0,
    "memory": "lots",
    "checkpoint_every": -1,
    "part": 3,
    "n_components": 1.5,
    "standardize": "yes",
    "whiten": 1,
    "center": "no",
    "progress": "yes",
    "ddof": -1,
    "window": 2.5,
    "half_life": 0,
    "solver": "svd",
    "on_change": "ignore",
    "verify": "yes",
}


@pytest.mark.parametrize(
    "name", [name for name, option in DECLARATIONS.items() if option.parse or option.choices]
)
def test_validation_error_names_option_and_value(name):
    value = INVALID_VALUES[name]
    function = sp.Accumulator if name in WINDOW else partial(sp.pca, X)
    if name in UPDATING:
        function = partial(sp.update, "model.npz", "events")
    with pytest.raises(sp.StreamPCAError, match=f"{name} must be .*, not {value!r}"):
        function(**{name: value})


def test_values_are_converted_to_canonical_form():
    options = parse_options({"memory": "2kB", "part": [np.int64(1), 2], "workers": None})
    assert options.get_given() == {"memory": 2000, "part": (1, 2)}
    assert repr(PCAOptions(np.int64(2), np.True_, ddof=1.0)) == repr(PCAOptions(2, True, ddof=1))
    assert Settings(sample_dims="time").sample_dims == ("time",)
