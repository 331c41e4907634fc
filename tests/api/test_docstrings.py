"""Every public callable has a numpydoc docstring and a return type other than ``Any``."""

import annotationlib
import inspect
import re

import pytest

import streampca as sp
from streampca.api.functions import compute_statistic

# These methods are called across packages, but are not part of the documented interface.
INTERNAL_METHODS = {
    "Moments.check_underflow",
    "Moments.compute_rounding_variances",
    "Moments.find_underflowed_columns",
    "Moments.get_divisor",
    "Moments.with_settings",
    "PCAModel.from_decomposition",
}
# These raise no error for any argument of the documented type.
WITHOUT_ERRORS = {
    "Accumulator.from_moments",
    "Moments",
    "PCAModel",
    "PCAModel.drop_moments",
    "StreamingPCA",
}


def find_public_callables():
    callables = {"compute_statistic": compute_statistic}
    for name in sp.__all__:
        if callable(value := getattr(sp, name)) and value is not sp.StreamPCAError:
            callables[name] = value
        if inspect.isclass(value):
            for attribute, method in inspect.getmembers(value, callable):
                # scikit-learn adds methods of its own to the estimator.
                module = getattr(method, "__module__", None) or ""
                if module.startswith("streampca.") and not attribute.startswith("_"):
                    callables[f"{name}.{attribute}"] = method
    return callables


CALLABLES = find_public_callables()
DOCUMENTED = [name for name in CALLABLES if name not in INTERNAL_METHODS]


def parse_sections(value):
    _, *parts = re.split(r"^(\w[\w ]*)\n-{3,}\n", inspect.getdoc(value), flags=re.MULTILINE)
    return dict(zip(parts[::2], parts[1::2], strict=True))


def get_signature(value):
    return inspect.signature(value, annotation_format=annotationlib.Format.STRING)


def test_exemptions_name_public_callables():
    assert CALLABLES.keys() >= INTERNAL_METHODS | WITHOUT_ERRORS


@pytest.mark.parametrize("name", DOCUMENTED)
def test_docstring_has_numpydoc_sections(name):
    value, sections = CALLABLES[name], parse_sections(CALLABLES[name])
    assert ">>>" in sections.get("Examples", "")
    assert "Raises" in sections or name in WITHOUT_ERRORS
    # Users get these from functions, and do not call their constructors with arguments.
    if name in ("Moments", "PCAModel"):
        assert "Attributes" in sections
        return
    signature = get_signature(value)
    entries = re.findall(r"^\S[^:\n]*", sections.get("Parameters", ""), re.MULTILINE)
    documented = set(re.findall(r"\w+", " ".join(entries)))
    assert documented == signature.parameters.keys() - {"self"}
    if not inspect.isclass(value):
        assert ("Returns" in sections) == (signature.return_annotation != "None")


@pytest.mark.parametrize("name", [name for name in CALLABLES if inspect.isroutine(CALLABLES[name])])
def test_return_type_is_not_any(name):
    annotation = get_signature(CALLABLES[name]).return_annotation
    assert annotation is not inspect.Signature.empty
    assert "Any" not in annotation.split(" | ")
