"""SciPy's private Cython table still declares the routines as we call them."""

import re

import pytest

from streampca.linalg.scipy_routines import ROUTINE_SIGNATURES, get_c_signature, load_routine

C_TYPES = {"c": "char *", "i": "int *", "s": "float *", "d": "double *"}


@pytest.mark.parametrize("name", ROUTINE_SIGNATURES)
def test_scipy_declares_the_expected_signature(name):
    _, argument_types = ROUTINE_SIGNATURES[name]
    # SciPy names float and double through the Cython typedefs `s` and `d`.
    declared = re.sub(r"__pyx_t_\w+_([sd]) \*", lambda m: C_TYPES[m[1]], get_c_signature(name))
    assert declared == f"void ({', '.join(C_TYPES[code] for code in argument_types)})"
    assert callable(load_routine(name))
