"""The device libraries that this machine has, for tests that run on each of them."""

from importlib.util import find_spec

import numpy as np
import pytest

torch = pytest.importorskip("torch")
HAS_GPU = torch.cuda.is_available()
requires_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a CUDA device")
GPU_LIBRARIES = ["torch"] + ["cupy"] * bool(find_spec("cupy"))


def copy_to_library(library, values):
    """Without a GPU, PyTorch's CPU device runs the same code."""
    if library == "cupy":
        import cupy

        return cupy.asarray(values)
    return torch.tensor(np.asarray(values), device="cuda" if HAS_GPU else "cpu")
