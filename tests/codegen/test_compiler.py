"""The cache of compiled kernels, and the choice of an instruction set."""

import numpy as np
import platformdirs
import pytest
from llvmlite import binding

import streampca as sp
from streampca.codegen import compiler
from streampca.codegen.targets import get_host_target

X = np.random.default_rng(0).standard_normal((40_000, 8))
needs_target = pytest.mark.skipif(not get_host_target(), reason="no kernels for this CPU")


@pytest.fixture
def fit_in_new_process(monkeypatch, tmp_path):
    """Returns a function that fits with no kernel loaded, and returns the number it compiled."""
    monkeypatch.setattr(platformdirs, "user_cache_path", lambda name: tmp_path / name)
    generate, generated = compiler.generate_module, []
    monkeypatch.setattr(compiler, "generate_module", lambda *a: generated.append(a) or generate(*a))

    def fit(x=X):
        monkeypatch.setattr(compiler, "_kernels", {})
        generated.clear()
        np.testing.assert_allclose(sp.accumulate(x).covariance(), np.cov(x.T, ddof=0), atol=1e-14)
        return len(generated)

    return fit


@needs_target
def test_kernel_is_compiled_once_and_again_if_its_file_is_damaged(fit_in_new_process, tmp_path):
    assert [fit_in_new_process(), fit_in_new_process()] == [1, 0]
    (path,) = (tmp_path / "streampca").iterdir()
    path.write_bytes(path.read_bytes()[:-100])
    assert [fit_in_new_process(), fit_in_new_process()] == [1, 0]


@needs_target
def test_cache_directory_is_optional(fit_in_new_process, tmp_path):
    (tmp_path / "streampca").write_text("not a directory")
    assert fit_in_new_process() == 1


def test_small_job_compiles_nothing(fit_in_new_process):
    assert fit_in_new_process(X[:20_000]) == 0


@pytest.mark.parametrize(
    ("features", "limit", "expected"),
    [
        ("avx2 fma f16c avx512f avx512vl avx512bw avx512dq avx512vnni", "", "avx512vnni"),
        ("avx2 fma f16c avx512f avx512vl avx512bw avx512dq avx512vnni", "avx2", "avx2"),
        ("avx2 fma f16c avx512f avx512vl avx512bw avx512dq", "avx512vnni", "avx512"),
        ("avx2 fma f16c avx512f", "", "avx2"),
        ("avx2 fma f16c", "none", None),
        ("avx2", "", None),
    ],
)
def test_instruction_set_is_the_best_allowed_one(features, limit, expected, monkeypatch):
    monkeypatch.setattr(binding, "get_process_triple", lambda: "x86_64-linux")
    monkeypatch.setattr(
        binding, "get_host_cpu_features", lambda: dict.fromkeys(features.split(), 1)
    )
    monkeypatch.setenv("STREAMPCA_ISA", limit)
    target = get_host_target.__wrapped__()
    assert (target and target.instruction_set) == expected


def test_unknown_instruction_set_is_refused(monkeypatch):
    monkeypatch.setenv("STREAMPCA_ISA", "sse9")
    with pytest.raises(sp.StreamPCAError, match="STREAMPCA_ISA='sse9'"):
        get_host_target.__wrapped__()
