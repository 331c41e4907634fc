import operator

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from streampca.schema.chunks import ChunkBoundaries
from streampca.schema.row_set import RowSet

rows = st.integers(0, 300)
simple_sets = st.one_of(
    st.builds(lambda *bounds: RowSet.from_range(range(*bounds)), rows, rows, st.integers(1, 250)),
    st.builds(RowSet.from_bounds, rows, rows),
    st.builds(
        lambda flags, start: RowSet.from_mask(np.array(flags, bool), start),
        st.lists(st.booleans()),
        rows,
    ),
)
row_sets = st.recursive(
    simple_sets, lambda children: st.builds(operator.or_, children, children), max_leaves=4
)


def to_python_set(rows):
    return set(rows.to_indices().tolist())


@given(row_sets, row_sets, rows, rows)
def test_operations_match_python_sets(a, b, start, stop):
    for combine in (operator.or_, operator.and_, operator.sub):
        assert to_python_set(combine(a, b)) == combine(to_python_set(a), to_python_set(b))
    assert to_python_set(a.clip(start, stop)) == to_python_set(a) & set(range(start, stop))
    assert to_python_set(a.shift(7)) == {row + 7 for row in to_python_set(a)}
    assert (a.count, bool(a)) == (len(to_python_set(a)), bool(to_python_set(a)))


@given(rows, rows, st.integers(1, 250))
def test_from_range_matches_range(start, stop, step):
    assert to_python_set(RowSet.from_range(range(start, stop, step))) == set(
        range(start, stop, step)
    )


@given(row_sets, st.integers(1, 40))
def test_iterate_chunks_yields_only_chunks_with_selected_rows(selected_rows, chunk_size):
    chunks = list(ChunkBoundaries(chunk_size).iterate_chunks(selected_rows))
    assert [index for index, _, _ in chunks] == sorted(
        {row // chunk_size for row in to_python_set(selected_rows)}
    )
    assert to_python_set(selected_rows) <= {
        row for _, start, stop in chunks for row in range(start, stop)
    }


def test_strides_over_a_trillion_rows_use_constant_memory():
    even, odd = (RowSet.from_range(range(first, 10**12, 2)) for first in (0, 1))
    assert not even & odd
    assert (even | odd).runs[0][:2] == (0, 10**12)
