"""Turning what `Accumulator.update` is given into rows and weights."""

import math
from typing import Any, NamedTuple

import numpy as np

from streampca.array_types import IndexArray
from streampca.batches.devices import (
    DeviceArray,
    RowArray,
    copy_to_device,
    copy_to_same_memory,
    get_namespace,
    is_asynchronous,
    is_on_device,
    to_device_batch,
    unwrap_loader_batch,
)
from streampca.batches.frames import is_frame, series_to_frame, wrap_frame
from streampca.batches.sparse import is_sparse, take_columns
from streampca.batches.validation import create_weights_shape_error, to_batch, to_weights
from streampca.errors import StreamPCAError
from streampca.schema.axes import resolve_sample_axes
from streampca.schema.features import Features
from streampca.schema.unused_data import check_unused_fields
from streampca.stats.preprocessing import count_preselection_steps
from streampca.stats.rounding import Roundoff, get_table_roundoff
from streampca.stats.settings import Settings

_OWNER = "the accumulator"


class ParsedBatch(NamedTuple):
    rows: RowArray
    features: Features
    # The columns to select once preprocessing has summed each row.
    select: IndexArray | None
    # The shape of the dimensions that were flattened into rows.
    sample_shape: tuple[int, ...]
    # That of a table's stored dtypes, if ``rows`` may have widened them.
    unit_roundoff: Roundoff | None = None


def parse_batch(batch: Any, features: Features, settings: Settings) -> ParsedBatch:
    """``features`` are those of the earlier batches, and have no columns if there were none."""
    needs_totals = bool(settings.preprocess and count_preselection_steps(settings.preprocess))
    dims = getattr(batch, "dims", None) if settings.sample_dims else None
    if is_on_device(batch):
        rows = to_device_batch(batch, "The batch")
    elif type(batch) is not np.ndarray and is_frame(batch):
        return _parse_frame(batch, features, needs_totals)
    elif features.names and (frame := series_to_frame(batch, features.names)) is not None:
        return _parse_frame(frame, features, needs_totals)
    else:
        rows = to_batch(unwrap_loader_batch(batch, "The batch"), "The batch")
    rows, sample_shape = _flatten_batch(rows, settings.sample_dims, dims, features.count)
    column_count, select = rows.shape[1], None
    if not features.count:
        features = _require_columns(Features.from_count(column_count))
        return ParsedBatch(rows, features, None, sample_shape)
    columns = features.locate_columns(column_count, None, "The batch", _OWNER)
    if needs_totals:
        batch_features = Features.from_count(column_count)
        _, select = features.locate_total_columns(batch_features, columns, "The batch")
    else:
        rows = take_columns(rows, columns)
    return ParsedBatch(rows, features, select, sample_shape)


def parse_weights(weights: Any, batch: ParsedBatch, keeps_on_device: bool) -> DeviceArray:
    """Return one float64 weight for each row: on the host, or on the device of the rows.

    Weights that are already on that device are not validated, which would wait for it.
    """
    rows, sample_shape = batch.rows, batch.sample_shape
    row_count = rows.shape[0]
    if len(sample_shape) > 1 or is_on_device(weights):
        weights = to_batch(weights, "weights")
        if (shape := tuple(weights.shape) or (1,)) not in (sample_shape, (row_count,)):
            raise create_weights_shape_error(shape, sample_shape)
        weights = weights.reshape(-1)
    if not keeps_on_device:
        return to_weights(weights, row_count)
    if not is_asynchronous(weights):
        return copy_to_device(to_weights(weights, row_count), rows)
    xp = get_namespace(weights)
    return copy_to_same_memory(xp.astype(weights, xp.float64, copy=False), rows)


def _parse_frame(frame: Any, features: Features, needs_totals: bool) -> ParsedBatch:
    table = wrap_frame(frame, "the batch")
    schema, numeric = table.schema, table.schema.numeric_features
    if not features.count:
        features = _require_columns(schema.get_default_features(np.empty(0, np.intp), "The batch"))
        check_unused_fields(schema, features, (), table.read_sample, "the batch")
    features.check_no_extra_columns(numeric.names, "The batch", _OWNER)
    columns, select = schema.locate_features(features, "The batch", _OWNER), None
    roundoff = get_table_roundoff(schema, columns)
    if needs_totals:
        numeric = schema.get_numeric_features(features)
        columns, select = features.locate_total_columns(numeric, columns, "The batch")
    rows = table.to_array(columns)
    return ParsedBatch(rows, features, select, rows.shape[:1], roundoff)


def _flatten_batch(
    batch: RowArray,
    sample_dims: tuple[str | int, ...] | None,
    dims: tuple[str, ...] | None,
    feature_count: int,
) -> tuple[RowArray, tuple[int, ...]]:
    """Return the batch as a 2-D array, and the shape of its sample dimensions."""
    if (ndim := batch.ndim) == 0:
        raise StreamPCAError(
            f"batch must have shape (n, p) or (p,), but it is the scalar {batch.item()!r}."
        )
    if ndim == 1:
        return batch[np.newaxis], (1,)
    samples: tuple[int, ...] = (0,)
    if sample_dims and not is_sparse(batch):
        # A state from a labeled store continues with plain arrays, whose dimensions have no names.
        lacks_names = feature_count and not dims and any(isinstance(d, str) for d in sample_dims)
        if not (lacks_names or ndim == 2 <= len(sample_dims)):
            samples = resolve_sample_axes(sample_dims, ndim, dims, "the batch")
    if ndim == 2 and samples == (0,):
        return batch, (batch.shape[0],)
    others = tuple(axis for axis in range(ndim) if axis not in samples)
    sample_shape = tuple(batch.shape[axis] for axis in samples)
    shape = math.prod(sample_shape), math.prod(batch.shape[axis] for axis in others)
    return get_namespace(batch).permute_dims(batch, samples + others).reshape(shape), sample_shape


def _require_columns(features: Features) -> Features:
    if not features.count:
        raise StreamPCAError("The batch has no numeric columns.")
    return features
