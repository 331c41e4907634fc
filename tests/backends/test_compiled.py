"""Each compiled kernel equals the general computation, for every instruction set."""

import ctypes
import mmap
import re

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from streampca.backends.base import RowCenter, ScatterSums
from streampca.backends.cpu.backend import BLAS_BACKEND
from streampca.backends.cpu.compiled import rowwise, scatter, threads
from streampca.backends.cpu.compiled.spec import (
    DISTANCES,
    PROJECTION,
    SCATTER,
    KernelSpec,
    get_byte_arithmetic,
)
from streampca.codegen.compiler import create_target_machine, generate_module
from streampca.codegen.targets import Target, get_host_target

HOST = get_host_target()
pytestmark = pytest.mark.skipif(HOST is None, reason="no kernels are generated for this CPU")
AVX2 = "+avx2,+fma,+f16c"
AVX512 = f"{AVX2},+avx512f,+avx512vl,+avx512bw,+avx512dq"
FLOATS = ["float64", "float32", "float16", "bfloat16"]
INTEGERS = ["int64", "uint64", "int32", "uint32", "int16", "uint16", "int8", "uint8", "bool"]
LAYOUTS = ["C", "F", "row slice", "column slice", "F row slice", "reversed", "strided", "broadcast"]
shapes = st.tuples(
    st.sampled_from([1, 7, 8, 9, 130, 255, 257, 1031]),
    st.sampled_from([1, 2, 3, 5, 16, 37, 50, 205]),
) | st.just((33_001, 3))
cases = {"shape": shapes, "layout": st.sampled_from(LAYOUTS), "seed": st.integers(0, 99)}


@pytest.fixture(autouse=True, scope="module")
def divide_large_blocks_among_three_threads():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(threads, "_MIN_THREAD_OPERATIONS", 2**18)
        patch.setattr(threads, "get_blas_thread_count", lambda: 3)
        yield


def create_spec(generator, dtype, arithmetic, instruction_set):
    """LLVM splits wide vectors, so the IR of every instruction set runs on this CPU."""
    return KernelSpec(generator, dtype, arithmetic, HOST._replace(instruction_set=instruction_set))


def copy_before_guard_page(array, order):
    """A read beyond the end of the result crashes the test."""
    size = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
    guard = ctypes.c_void_p(memory.ctypes.data + size)
    assert ctypes.CDLL(None).mprotect(guard, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    copy = memory[size - array.nbytes : size].view(array.dtype).reshape(array.shape, order=order)
    copy[...] = array
    return copy


def create_block(shape, dtype, layout, seed):
    """Return rows, and a center near their mean."""
    rng, (row_count, column_count) = np.random.default_rng(seed), shape
    dtype = np.dtype(ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype)
    offset = {8: 1e12, 4: 1e6, 2: 500, 1: 0}[dtype.itemsize] * (seed % 2)
    low = -128 if dtype.kind != "u" and dtype.kind != "b" else 0
    values = rng.integers(
        low, 2 if dtype.kind == "b" else low + 256, (2 * row_count, 2 * column_count)
    )
    values = (values + offset + (0 if dtype.kind in "iub" else rng.random(values.shape))).astype(
        dtype
    )
    if layout in ("C", "F"):
        values = values[:row_count, :column_count]
    values = copy_before_guard_page(values, "F" if layout.startswith("F") else "C")
    block = {
        "row slice": values[1::2, -column_count:],
        "reversed": values[::-2, ::-2],
        "strided": values[1::2, 1::2],
        "broadcast": np.broadcast_to(values[-1, -column_count:], shape),
    }.get(layout, values[-row_count:, -column_count:])
    return block, offset + rng.random(column_count)


def compute_both_sums(spec, block, center, weights):
    size = len(center)
    actual, expected = (ScatterSums(np.ones((size, size)), np.ones(size)) for _ in range(2))
    scatter.add_fused_scatter(spec, actual, block, center, weights, None)
    rows = block.astype("f8")
    BLAS_BACKEND.add_scatter(expected, rows, center, weights, single=False, check_cancelled=None)
    assert (np.triu(actual.scatter_lower, 1) == np.triu(np.ones((size, size)), 1)).all()
    return actual, expected


@pytest.mark.parametrize(
    ("dtype", "arithmetic", "instruction_set"),
    [(dtype, "float64", "avx2") for dtype in FLOATS + INTEGERS]
    + [("float32", "float32", "avx2"), ("float64", "float32", "avx512")]
    + [("float32", "float64", "avx512")],
)
@settings(max_examples=20)
@given(is_weighted=st.booleans(), **cases)
def test_scatter_equals_blas(dtype, arithmetic, instruction_set, shape, layout, seed, is_weighted):
    block, center = create_block(shape, dtype, layout, seed)
    weights = np.random.default_rng(seed).integers(0, 5, len(block)) / 3 if is_weighted else None
    spec = create_spec(SCATTER, dtype, arithmetic, instruction_set)
    actual, expected = compute_both_sums(spec, block, center, weights)
    norms = np.sqrt(expected.scatter_lower.diagonal())
    errors = np.tril(actual.scatter_lower - expected.scatter_lower) / np.outer(norms, norms)
    assert np.abs(errors).max() < (1e-14 if arithmetic == "float64" else 1e-5)
    residuals = block.astype("f8").astype(np.longdouble) - center
    residual_sum = 1 + (residuals.T * (1 if weights is None else weights)).sum(axis=1)
    errors = (actual.residual_sum - residual_sum) / (norms * len(block) ** 0.5)
    assert np.abs(errors).max() < 1e-14


@pytest.mark.parametrize(
    ("dtype", "instruction_set"),
    [("uint8", name) for name in ("avx2", "avx512", "avx512vnni", "neon")]
    + [("int8", "avx512vnni"), ("int8", "avx2"), ("bool", "avx2")],
)
@settings(max_examples=20)
@given(**cases)
def test_8_bit_scatter_is_exact(dtype, instruction_set, shape, layout, seed):
    block, _ = create_block(shape, dtype, layout, seed)
    arithmetic = get_byte_arithmetic(HOST._replace(instruction_set=instruction_set))
    center = np.full(shape[1], 128.0 * (dtype == "uint8"))
    spec = create_spec(SCATTER, dtype, arithmetic, instruction_set)
    actual, expected = compute_both_sums(spec, block, center, None)
    np.testing.assert_array_equal(np.tril(actual.scatter_lower), np.tril(expected.scatter_lower))
    np.testing.assert_array_equal(actual.residual_sum, expected.residual_sum)


def create_rowwise_case(shape, dtype, layout, seed):
    block, origin = create_block(shape, dtype, layout, seed)
    rng = np.random.default_rng(seed)
    if seed % 3 == 0 and layout != "broadcast" and dtype.startswith("float"):
        block[rng.random(shape) < 0.01] = np.nan
    fill = rng.random(shape[1]) if seed % 4 < 2 else None
    masked = rng.random(shape[1]) < 0.1
    return block, RowCenter(origin, rng.random(shape[1]), masked, fill), rng


ROWWISE_KERNELS = [("float32", "avx2"), ("float64", "avx512"), ("uint8", "avx2")]


@pytest.mark.parametrize(("dtype", "instruction_set"), ROWWISE_KERNELS)
@settings(max_examples=40)
@given(
    count=st.sampled_from([1, 2, 5, 12, 13, 50]), out_dtype=st.sampled_from(["f4", "f8"]), **cases
)
def test_projection_equals_blas(dtype, instruction_set, shape, layout, seed, count, out_dtype):
    block, center, rng = create_rowwise_case(shape, dtype, layout, seed)
    matrix = rng.standard_normal((shape[1], count)) / shape[1]
    expected = np.empty((len(block), count))
    actual = copy_before_guard_page(np.empty(expected.shape, out_dtype), "C")
    is_finite = BLAS_BACKEND.project(block, center, matrix, expected)
    spec = create_spec(PROJECTION, dtype, "float64", instruction_set)
    assert rowwise.project_rows(spec, block, center, matrix, actual) == is_finite
    np.testing.assert_allclose(actual, expected, rtol=np.finfo(out_dtype).eps, atol=1e-12)


@pytest.mark.parametrize(("dtype", "instruction_set"), ROWWISE_KERNELS[:2])
@settings(max_examples=40)
@given(count=st.sampled_from([1, 2, 13]), rank=st.sampled_from([0, 1, 30, 205]), **cases)
def test_distances_equal_their_formulas(dtype, instruction_set, shape, layout, seed, count, rank):
    block, center, rng = create_rowwise_case(shape, dtype, layout, seed)
    size, count = shape[1], min(count, shape[1])
    factors, shift, variances = rng.random(size), rng.random(size), 1 + rng.random(count)
    basis = rng.standard_normal((size, count)) / size
    whitener = np.tril(rng.standard_normal((size, min(rank, size))))
    BLAS_BACKEND.project(block, center, np.eye(size), centered := np.empty(shape))
    scores = (scaled := centered * factors + shift) @ basis
    terms = scaled - scores @ basis.T, scores / np.sqrt(variances), centered @ whitener
    expected = np.column_stack([(each**2).sum(axis=1) for each in terms])
    spec = create_spec(DISTANCES, dtype, "float64", instruction_set)
    actual = rowwise.compute_squared_distances(
        spec, block, center, (factors, shift), basis, variances, whitener
    )
    np.testing.assert_allclose(actual, expected, rtol=1e-12, atol=1e-10)


@pytest.mark.parametrize(
    ("argument", "value"),
    [
        ("scatter_lower", np.zeros((3, 3))),
        ("scatter_lower", np.zeros((4, 4), "f4")),
        ("scatter_lower", np.broadcast_to(0.0, (4, 4))),
        ("residual_sum", np.zeros(8)[::2]),
        ("center", np.zeros(3)),
        ("weights", np.ones(9)),
        ("block", np.ones((10, 4), "f4")),
    ],
)
def test_arguments_are_checked_before_generated_code_runs(argument, value):
    given = {
        "scatter_lower": np.zeros((4, 4)),
        "residual_sum": np.zeros(4),
        "block": np.ones((10, 4)),
    }
    given |= {"center": np.zeros(4), "weights": None, argument: value}
    sums = ScatterSums(given.pop("scatter_lower"), given.pop("residual_sum"))
    spec = create_spec(SCATTER, "float64", "float64", "avx2")
    with pytest.raises(TypeError, match="Expected"):
        scatter.add_fused_scatter(spec, sums, **given, check_cancelled=None)


@pytest.mark.parametrize(
    ("target", "arithmetic", "instruction", "count"),
    [
        (Target("avx2", "x86_64-linux", "x86-64", AVX2), "float64", r"vfmadd\w+pd.*ymm", 12),
        (Target("avx2", "x86_64-linux", "x86-64", AVX2), "int16", r"vpmaddwd.*ymm", 8),
        (Target("avx512", "x86_64-linux", "x86-64", AVX512), "float64", r"vfmadd\w+pd.*zmm", 24),
        (
            Target("avx512vnni", "x86_64-linux", "x86-64", f"{AVX512},+avx512vnni"),
            "int8",
            r"vpdpbusd.*zmm",
            24,
        ),
        (Target("neon", "aarch64-linux", "generic", ""), "float64", r"fmla", 24),
    ],
)
def test_register_tile_fits_in_the_registers(target, arithmetic, instruction, count):
    if arithmetic == "int8" and not HOST.triple.startswith("x86_64"):
        pytest.skip("llvmlite parses inline assembly only for the host")
    machine = create_target_machine(target)
    for generator in (SCATTER, PROJECTION) if arithmetic == "float64" else (SCATTER,):
        spec = KernelSpec(generator, "uint8", arithmetic, target)
        assembly = machine.emit_assembly(generate_module(spec, machine))
        blocks = re.split(r"\n\.LBB|\n\t(?:j\w+|b\.\w+)\t", assembly)
        loops = [block for block in blocks if re.search("prefetch|prfm", block)]
        (loop,) = (block for block in loops if len(re.findall(instruction, block)) == count)
        assert not re.search(r"%rsp|\[sp", loop)
