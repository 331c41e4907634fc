"""`GuardedArray` as one of xarray's backend arrays, which its lazy wrappers test for by class."""

from xarray.backends import BackendArray

from streampca.sources.guard.proxy import GuardedArray


class GuardedBackendArray(GuardedArray, BackendArray):
    """Checks the regions that xarray reads from a file."""
