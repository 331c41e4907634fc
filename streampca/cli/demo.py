"""A fit with a known solution, on a store that is far larger than the memory budget."""

import os
import tempfile
import time
from collections.abc import Iterator

from streampca.api.demo import OFFSET, STORE_BYTES, write_demo_store
from streampca.api.functions import pca
from streampca.cli.summary import format_summary_text
from streampca.formatting import format_bytes

_BUDGET_BYTES, _COMPONENT_COUNT = 40_000_000, 5


def run_demo() -> Iterator[str]:
    """Yield each line of output as soon as it is available."""
    with tempfile.TemporaryDirectory(prefix="streampca-") as directory:
        path, size = os.path.join(directory, "demo.zarr"), format_bytes(STORE_BYTES)
        yield f"Writing a Zarr store of {size}, with values offset by {OFFSET:g}."
        solution = write_demo_store(path)
        yield f"Fitting it with a memory budget of {format_bytes(_BUDGET_BYTES)}.\n"
        start = time.perf_counter()
        model = pca(path, _COMPONENT_COUNT, memory=_BUDGET_BYTES)
        seconds = time.perf_counter() - start
    yield format_summary_text(model)
    variance_error, component_error = solution.compute_errors(model)
    yield f"\nFitted in {seconds:.2f} s. Largest error against the exact solution:"
    yield f"  variances   {variance_error:.1e} (relative)"
    yield f"  components  {component_error:.1e}"
