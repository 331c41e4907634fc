"""BLAS and LAPACK routines from SciPy's Cython table, called through ctypes.

``__pyx_capi__`` is the only private SciPy API that this package uses. It is needed because SciPy's
Python wrappers hold the GIL, which would serialize the worker threads and block Ctrl-C.
"""

import ctypes
from collections.abc import Callable
from functools import cache
from importlib import import_module

# The library and the arguments of each routine that we call. Every argument is a pointer to a
# char (c), an int (i), a float (s) or a double (d). A test compares these with SciPy's.
ROUTINE_SIGNATURES = {
    "sgemv": ("blas", "ciissisissi"),
    "dgemv": ("blas", "ciiddididdi"),
    "sgemm": ("blas", "cciiissisissi"),
    "dgemm": ("blas", "cciiiddididdi"),
    "ssyrk": ("blas", "cciississi"),
    "dsyrk": ("blas", "cciiddiddi"),
    "dgejsv": ("lapack", "cccccciididdididiii"),
    "dpstrf": ("lapack", "cidiiiddi"),
    "dsyevr": ("lapack", "cccididdiididdiidiiii"),
}

_get_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_get_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _get_capsule(name: str) -> object:
    library, _ = ROUTINE_SIGNATURES[name]
    return import_module(f"scipy.linalg.cython_{library}").__pyx_capi__[name]


def get_c_signature(name: str) -> str:
    """Return the C signature that the installed SciPy declares for the routine ``name``."""
    signature: bytes = _get_capsule_name(_get_capsule(name))
    return signature.decode()


@cache
def load_routine(name: str) -> Callable[..., None]:
    """Return the routine ``name``. It releases the GIL, and validates none of its arguments."""
    _, argument_types = ROUTINE_SIGNATURES[name]
    prototype = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * len(argument_types))
    return prototype(_get_capsule_pointer(_get_capsule(name), get_c_signature(name).encode()))


def create_int_pointer(value: int) -> object:
    return ctypes.byref(ctypes.c_int(value))
