"""Applying a projection to any source: in memory, lazily, or streamed to disk."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from itertools import accumulate
from typing import Any

import numpy as np

from streampca.batches.devices import get_namespace, is_on_device
from streampca.batches.dtypes import is_float_dtype, is_real_dtype
from streampca.batches.frames import series_to_frame, stack_list_column
from streampca.batches.sparse import is_sparse
from streampca.decomposition.projection import Projection
from streampca.errors import InvalidValueError, StreamPCAError
from streampca.execution.planning.job import Job
from streampca.execution.planning.opening import open_aligned_job
from streampca.execution.tasks.transform import (
    transform_in_place,
    transform_lazily,
    transform_to_memory,
)
from streampca.execution.tasks.write_scores import ScoreOutput, transform_to_file
from streampca.filesystem.location import Location, strip_credentials
from streampca.options import Options, PathLike
from streampca.sources.discovery import count_dimensions, is_dask_array, is_in_memory, is_path
from streampca.stats.moments import Moments
from streampca.writers.sample_coords import SampleCoords, concat_sample_coords
from streampca.writers.selection import create_score_writer

# Up to this size, projecting an array takes less time than planning a pass.
_MAX_UNPLANNED_VALUES = 2**20


def get_score_dtype(inputs: Iterable[np.dtype[Any]], requested: Any = None) -> np.dtype[Any]:
    """Return ``requested``, or float32 if every input is float32 or narrower, or else float64."""
    if requested is None:
        is_narrow = all(is_float_dtype(dtype) and dtype.itemsize <= 4 for dtype in inputs)
        return np.dtype(np.float32 if is_narrow else np.float64)
    with suppress(TypeError):
        if (dtype := np.dtype(requested)) in (np.float16, np.float32, np.float64):
            return dtype  # type: ignore[no-any-return]
    raise StreamPCAError(f"dtype must be float16, float32 or float64, not {requested!r}.")


def apply_projection(
    projection: Projection,
    moments: Moments,
    source: Any,
    out: PathLike | None,
    dtype: Any,
    options: Options,
    overwrite: bool = False,
) -> Any:
    features, source = (
        moments.features,
        stack_list_column(source) if is_in_memory(source) else source,
    )
    is_small = (
        type(source) is np.ndarray and source.ndim == 2 and source.size <= _MAX_UNPLANNED_VALUES
    )
    has_no_options = not (
        out or options.get_given() or features.positions or moments.settings.preprocess
    )
    if (
        is_small
        and has_no_options
        and source.shape[1] == features.count
        and is_real_dtype(source.dtype)
    ):
        # The general path below locates the invalid value, or applies the missing-value policy.
        with suppress(InvalidValueError):
            scores = np.empty(
                (len(source), projection.output_count), get_score_dtype([source.dtype], dtype)
            )
            projection(source, scores)
            return scores
    if is_in_memory(source) and features.source_column_count > 1 and count_dimensions(source) == 1:
        names = features.names if options.columns is None else tuple(np.ravel(options.columns))
        row = series_to_frame(source, names)
        if row is None:
            is_array = isinstance(source, np.memmap) or is_on_device(source) or is_sparse(source)
            row = source.reshape(1, -1) if is_array else [source]
        scores = apply_projection(projection, moments, row, out, dtype, options, overwrite)
        return scores if out is not None else scores[0]
    if options.checkpoint is not None and out is None:
        label = strip_credentials(str(options.checkpoint))
        raise StreamPCAError(f"checkpoint={label!r} requires an output file. Also pass out=PATH.")
    if options.keep is not None and out is None:
        raise StreamPCAError(
            f"keep={options.keep!r} requires a Parquet or CSV output. Also pass out=PATH."
        )
    is_lazy = out is None and is_dask_array(source)
    job = open_aligned_job(source, options, moments, count_rows=not is_lazy)
    projection = replace(
        projection,
        centering=replace(projection.centering, missing=job.settings.missing),
        device=options.device,
    )
    dtype = get_score_dtype((job_input.source.info.schema.dtype for job_input in job.inputs), dtype)
    if is_lazy:
        return transform_lazily(job, projection, dtype, _get_block_offsets(job, source))
    if out is None and is_on_device(source) and projection.device is None:
        xp, shape = get_namespace(source), (job.row_count, projection.output_count)
        scores = xp.empty(shape, dtype=getattr(xp, dtype.name), device=source.device)
        transform_in_place(job, projection, dtype, scores)
        return scores
    if out is None:
        return transform_to_memory(job, projection, dtype, options)
    location = Location.parse(out, options.storage_options)
    inputs = moments.manifest.list_locations() + job.list_locations()
    default_names = (f"PC{index + 1}" for index in range(projection.output_count))
    open_writer = partial(
        create_score_writer,
        location,
        list(getattr(projection, "names", default_names)),
        dtype,
        inputs=[job_input.source.info for job_input in job.inputs],
        input_root=_get_single_path(source, options),
        has_kept_columns=any(job_input.kept_columns for job_input in job.inputs),
        read_labels=cache(lambda: None if job.stream else read_sample_coords(job)),
    )
    output, digest = ScoreOutput(location, inputs, overwrite), projection.compute_digest()
    return transform_to_file(
        job, projection, dtype, options, output=output, model_digest=digest, open_writer=open_writer
    )


def read_sample_coords(job: Job) -> SampleCoords:
    return concat_sample_coords(
        [(job_input.source.info, job_input.rows) for job_input in job.inputs], job.label
    )


def _get_block_offsets(job: Job, array: Any) -> list[int]:
    """Return the row boundaries of a Dask array's blocks, in the units that the job plans in."""
    if job.graph_sources:
        chunks = job.inputs[0].source.info.chunks
        return [chunks.get_offset(index) for index in range(array.numblocks[0] + 1)]
    return [0, *accumulate(array.chunks[0])]


def _get_single_path(source: Any, options: Options) -> Location | None:
    """Return the path or URL that is the whole of ``source``, if there is one."""
    if isinstance(source, list | tuple) and len(source) == 1:
        source = source[0]
    return Location.parse(source, options.storage_options) if is_path(source) else None
