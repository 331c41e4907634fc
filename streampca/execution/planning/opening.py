"""Opening a job: from the user's source and options to a `Job`, reading only metadata."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import accumulate, chain
from typing import Any

import numpy as np

from streampca.errors import StreamPCAError
from streampca.execution.planning.agreement import check_agreement
from streampca.execution.planning.applicability import check_options_apply
from streampca.execution.planning.job import InputSlice, Job, JobInput
from streampca.execution.planning.row_order import align_row_order
from streampca.execution.planning.schema_alignment import SchemaAligner
from streampca.execution.planning.selection import (
    UNBOUNDED_ROWS,
    check_length,
    map_features,
    select_features,
    select_rows,
    split_rows,
)
from streampca.execution.planning.weights import RowWeights, open_weights
from streampca.options import Options
from streampca.schema.features import Features
from streampca.schema.row_set import RowSet
from streampca.sources.base import Source, SourceInfo
from streampca.sources.capabilities import compute_row_counts, replace_info
from streampca.sources.discovery import BatchStream, SourceOpener
from streampca.sources.duplicates import check_distinct_sources
from streampca.sources.lineage import find_dependencies
from streampca.stats.moments import Moments
from streampca.stats.settings import Settings, create_settings


def open_job(
    data: Any,
    options: Options,
    settings: Settings,
    features: Features | None = None,
    *,
    owner: str = "the model",
    forbid_extra_columns: bool = False,
    count_rows: bool = False,
    columns: Any = None,
    opener: SourceOpener | None = None,
) -> Job:
    """Open the sources in ``data`` and resolve the options against them.

    If ``features`` is given, the columns of ``owner`` are located in the data instead of being
    selected from it, and ``columns`` may say which they are. ``count_rows`` computes
    the sizes of Dask blocks if they are unknown.
    """
    opener = opener or SourceOpener(
        settings.variable, options.storage_options, sample_dims=settings.sample_dims
    )
    # An explicit stop or a mask asserts that the selected rows are written.
    rows = options.rows
    is_committed = (rows.stop or 0) > 0 if isinstance(rows, slice) else rows is not None
    opener.absent, opener.is_committed = settings.absent, is_committed
    opener.csv_options = settings.csv_options
    opener.allows_missing_rows = settings.missing in ("drop", "mean")
    sources = opener.open(data)
    remaining = iter(sources)
    if (first := next(remaining, None)) is None:
        if opener.unfinished is None:
            raise StreamPCAError("There are no rows: the list or stream of batches is empty.")
        return Job([], features or Features.from_count(0), settings)
    if not (isinstance(sources, BatchStream) or first.info.row_count):
        # A table without rows may not show which of its columns are numeric.
        first = next((source for source in sources if source.info.row_count), first)
    # An update opens only some of its sources, and its options must equal the saved ones.
    if not (features and forbid_extra_columns):
        check_options_apply(options, [first] if isinstance(sources, BatchStream) else sources)

    weights = open_weights(options, first.info.schema, is_committed)
    settings = replace(settings, weights=weights.description)
    if features is None:
        # A saved state already determines its sample dimensions.
        if settings.sample_dims is None:
            _check_default_sample_dim(first.info)
        features = select_features(first, options, weights.column)
        column_count = first.info.schema.column_count
        aligner = SchemaAligner(features, first.info.label, settings.preprocess, True, column_count)
    else:
        keep = get_kept_columns(options)
        aligner = SchemaAligner(
            features, owner, settings.preprocess, forbid_extra_columns, keep=keep
        )
        if columns is not None:
            aligner = replace(
                aligner,
                features=map_features(first.info, columns, features, settings.preprocess),
                owner=first.info.label,
                column_count=first.info.schema.column_count,
            )

    is_growing = opener.unfinished is not None
    if isinstance(sources, BatchStream):
        if options.part is not None:
            raise StreamPCAError(
                f"part={options.part} needs the number of rows, which a stream does not have."
            )
        stream = _iterate_stream(chain([first], remaining), options.rows, aligner, weights)
        sample = aligner.create_input(0, first, RowSet(), RowSet(), ())
        job = Job([sample], features, settings, stream=stream)
        return _attach_dependencies(
            check_agreement(job, options, owner, is_growing=is_growing), data, options
        )

    selects_rows = options.rows is not None or options.part is not None
    if count_rows or selects_rows or not weights.can_match_blocks(sources):
        sources = list(map(compute_row_counts, sources))
        weights = replace(weights, sources=list(map(compute_row_counts, weights.sources)))
    # While the data and the weights are both being appended to, one may be ahead of the other.
    if not (is_growing and len(sources) == 1 and weights.is_one_stored_array):
        weights.check_row_count(sum(source.info.row_count for source in sources))
    job = Job(_create_inputs(sources, options, aligner, weights), features, settings, options.part)
    job = check_agreement(job, options, owner, is_growing=is_growing)
    return _attach_dependencies(align_row_order(job, options), data, options)


def _check_default_sample_dim(info: SourceInfo) -> None:
    if (axes := info.sample_axes) and (time_dim := axes.feature_time_dim):
        (first_dim,) = axes.sizes
        raise StreamPCAError(
            f"The samples of {info.label} are ambiguous: its first dimension, {first_dim!r}, is "
            f"spatial, and {time_dim!r} holds dates. Pass sample_dims={time_dim!r} for one sample "
            f"per time step, or list the spatial dimensions, as in sample_dims={first_dim!r}."
        )


def _attach_dependencies(job: Job, data: Any, options: Options) -> Job:
    return replace(job, dependencies=find_dependencies(data, job.sources, options.storage_options))


def open_aligned_job(
    data: Any,
    options: Options,
    state: Moments,
    count_rows: bool = True,
    unfinished: list[str] | None = None,
) -> Job:
    """Open new data so that it is read as the rows of ``state`` were.

    If ``unfinished`` is given, files that are still being written are listed in it and skipped.
    """
    fitted = state.settings
    inherited = Settings(
        missing=fitted.missing,
        preprocess=fitted.preprocess,
        csv_options=fitted.csv_options,
        # Each row is mapped separately, so a repeated time step is not counted twice.
        allow_duplicate_times=True,
    )
    settings = create_settings(options, inherited)
    sample_dims = settings.sample_dims or fitted.sample_dims
    opener = SourceOpener(
        settings.variable, options.storage_options, unfinished, fitted.variable, sample_dims
    )
    job = open_job(
        data,
        options,
        settings,
        state.features,
        count_rows=count_rows,
        columns=options.columns,
        opener=opener,
    )
    if unfinished is not None and fitted.absent != "skip":
        job = replace(job, inputs=[_mark_fitted_rows(each, state) for each in job.inputs])
    # The saved `absent` policy was chosen for the fitted sources, and applies to no others.
    if options.absent is None and all(
        state.manifest.get(each.source.info.location) for each in job.inputs
    ):
        return replace(job, settings=replace(job.settings, absent=fitted.absent))
    return job


def _mark_fitted_rows(job_input: JobInput, state: Moments) -> JobInput:
    source = job_input.source
    entry = state.manifest.get(source.info.location)
    if entry is None or source.info.fill_value is None or job_input.weights:
        return job_input
    return replace(
        job_input, source=replace_info(source, fitted_row_count=entry.processed_rows.stop)
    )


def get_kept_columns(options: Options) -> list[Any]:
    """The ``keep`` option as a list of JSON values, without repeats."""
    if (keep := options.keep) is None:
        return []
    given = [keep] if isinstance(keep, str) or not isinstance(keep, Iterable) else keep
    columns = [column.item() if isinstance(column, np.generic) else column for column in given]
    return [column for index, column in enumerate(columns) if column not in columns[:index]]


def _create_inputs(
    sources: list[Source], options: Options, aligner: SchemaAligner, weights: RowWeights
) -> list[JobInput]:
    infos = [source.info for source in sources]
    check_distinct_sources(sources)
    *offsets, total_rows = accumulate((info.row_count for info in infos), initial=0)
    selected = select_rows(options.rows, total_rows)
    requested = [
        selected.clip(offset, offset + info.row_count).shift(-offset)
        for info, offset in zip(infos, offsets, strict=True)
    ]
    rows = requested if options.part is None else split_rows(infos, requested, options.part)
    return [
        aligner.create_input(i, source, requested[i], rows[i], weights.locate(source, offsets[i]))
        for i, source in enumerate(sources)
    ]


def _iterate_stream(
    batches: Iterable[Source], rows: Any, aligner: SchemaAligner, weights: RowWeights
) -> Iterator[InputSlice]:
    """Each batch is a source whose row indices continue those of the batch before it."""
    selected, start = select_rows(rows, UNBOUNDED_ROWS), 0
    for source in batches:
        stop = source.info.row_count
        if weights.sources and stop > weights.row_count:
            raise StreamPCAError(
                f"weights has {weights.row_count:,} entries, but the stream has more rows."
            )
        if batch_rows := selected.clip(start, stop):
            batch_weights = weights.locate(source, 0)
            job_input = aligner.create_input(0, source, batch_rows, batch_rows, batch_weights)
            yield job_input.slice_rows(start, stop)
        start = stop
        if isinstance(rows, slice | range) and start >= selected.stop:
            return
    weights.check_row_count(start)
    if not isinstance(rows, slice | range | None):
        check_length("rows is a mask of", len(rows), start)
