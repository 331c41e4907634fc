"""Which NumPy dtypes hold real numbers. NumPy's own checks do not know ml_dtypes' bfloat16."""

from typing import Any

import numpy as np


def is_bfloat16(dtype: np.dtype[Any]) -> bool:
    return dtype.kind == "V" and dtype.type.__name__ == "bfloat16"


def is_float_dtype(dtype: np.dtype[Any]) -> bool:
    """Whether values are rounded, and may be NaN or infinite."""
    return dtype.kind == "f" or is_bfloat16(dtype)


def is_real_dtype(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "biuf" or is_bfloat16(dtype)
