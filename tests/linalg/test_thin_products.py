import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

from streampca.linalg.thin import products
from streampca.linalg.thin.products import ScatterOperator, WeightedBlock
from streampca.linalg.threads import ThreadTeam


@settings(max_examples=80, derandomize=True, deadline=None)
@given(
    shape=st.tuples(st.integers(1, 120), st.integers(1, 70))
    | st.sampled_from([(2000, 19), (5, 4200)]),
    vector_count=st.integers(1, 17),
    stored=st.sampled_from(["f4", "f8"]),
    working=st.sampled_from(["f4", "f8"]),
    layout=st.sampled_from(["contiguous", "reversed view", "csr"]),
    offset=st.sampled_from([0, 1e4, 1e12]),
    thread_count=st.integers(1, 3),
)
def test_product_equals_numpy(shape, vector_count, stored, working, layout, offset, thread_count):
    rng = np.random.default_rng(shape)
    origin = np.full(shape[1], 0.25 if layout == "csr" else offset, stored).astype("f8")
    x = (rng.standard_normal(shape) + origin).astype(stored)
    if layout == "csr":
        x[rng.random(shape) < 0.7] = 0
    rows = sparse.csr_array(x) if layout == "csr" else x
    if layout == "reversed view":
        rows = np.pad(x[::-1], ((0, 0), (1, 2)), constant_values=np.nan)[::-1, 1:-2]
    weights, remainder = rng.integers(0, 3, shape[0]) / 2, rng.random(shape[1]) / 9
    panel = rng.standard_normal((vector_count, shape[1])).astype(working)
    blocks = [WeightedBlock(rows[part], weights[part]) for part in (slice(1), slice(1, None))]
    with pytest.MonkeyPatch.context() as patch, ThreadTeam(thread_count) as team:
        patch.setattr(products, "_MIN_THREAD_VALUES", 1)
        patch.setattr(products, "_MIN_THREAD_VALUES_PER_COLUMN", 0)
        actual = ScatterOperator(blocks[: shape[0]], origin, remainder, team).multiply(panel)
    centered = x - origin - remainder
    bound = (np.abs(panel) @ (np.abs(centered).T + 1) * weights) @ (np.abs(centered) + 1)
    error = np.abs(actual - (panel @ centered.T * weights) @ centered)
    assert (error <= 4 * np.finfo(working).eps * bound).all()


def test_operands_that_the_kernel_would_overrun_are_rejected():
    rows, zeros, team = np.ones((4, 6)), np.zeros(6), ThreadTeam(1)
    for block in (rows, np.ones(3)), (rows[:, :5], np.ones(4)), (rows.astype("f2"), np.ones(4)):
        with pytest.raises(TypeError, match="Unsupported block"):
            ScatterOperator([WeightedBlock(*block)], zeros, zeros, team)
    with pytest.raises(TypeError, match="Unsupported panel"):
        ScatterOperator([WeightedBlock(rows, np.ones(4))], zeros, zeros, team).multiply(rows.T)
