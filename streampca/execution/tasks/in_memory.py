"""The moments of an array that is so small, or on a GPU so quick, that a plan would be slower."""

from typing import Any

import numpy as np

from streampca.backends.cpu.backend import BLAS_BACKEND
from streampca.batches.devices import is_asynchronous, to_device_batch
from streampca.batches.dtypes import is_real_dtype
from streampca.errors import InvalidValueError
from streampca.linalg.blocking import get_block_rows
from streampca.options import Options
from streampca.schema.features import Features
from streampca.schema.manifest import SourceManifest
from streampca.schema.row_hashes import MemoryFingerprint
from streampca.sources.lineage import find_lineage
from streampca.stats.moments import Moments
from streampca.stats.rounding import get_array_roundoff
from streampca.stats.scatter.dense import compute_block_state
from streampca.stats.settings import Settings

_MAX_VALUES, _MAX_FEATURES = 2**18, 1024
_MAX_GPU_VALUES = 2**31
_SUPPORTED_OPTIONS = {"absent", "missing", "precision"}


def accumulate_small_array(data: Any, options: Options, settings: Settings) -> Moments | None:
    """None if the input needs the general path, which also locates any invalid value."""
    if not (is_asynchronous(data) or (type(data) is np.ndarray and is_real_dtype(data.dtype))):
        return None
    needs_plan = settings.is_order_dependent or settings.preprocess or settings.sample_dims
    if needs_plan or data.ndim != 2 or options.get_given().keys() - _SUPPORTED_OPTIONS:
        return None
    # A view of a memory map depends on its file, which only a planned job records.
    if type(data) is np.ndarray and data.base is not None and find_lineage(data):
        return None
    row_count, feature_count = data.shape
    if not (row_count and 0 < feature_count <= _MAX_FEATURES):
        return None
    if is_asynchronous(data):
        data, max_rows = to_device_batch(data, "the array"), _MAX_GPU_VALUES // feature_count
    else:
        max_rows = min(_MAX_VALUES // feature_count, get_block_rows(feature_count))
    if row_count > max_rows:
        return None
    try:
        backend = BLAS_BACKEND if type(data) is np.ndarray else None
        state = compute_block_state(data, None, settings.is_single_precision, backend=backend)
    except InvalidValueError:
        return None
    fingerprints = (MemoryFingerprint.from_batch(data),) if type(data) is np.ndarray else ()
    manifest = SourceManifest((), fingerprints, has_memory_rows=True)
    features, roundoff = Features.from_count(feature_count), get_array_roundoff(data)
    return Moments(state, features, settings, manifest, unit_roundoff=roundoff)
