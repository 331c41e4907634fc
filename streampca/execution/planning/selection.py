"""The options ``rows``, ``part``, ``columns`` and ``exclude``, resolved to indices."""

import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from streampca.array_types import IndexArray
from streampca.errors import StreamPCAError
from streampca.formatting import format_count, format_list
from streampca.options import Options
from streampca.schema.features import Features
from streampca.schema.row_set import RowSet
from streampca.schema.table import RAGGED_LISTS
from streampca.schema.unused_data import check_unused_fields
from streampca.sources.base import Source, SourceInfo, SourceSchema
from streampca.sources.capabilities import Previewable, implements
from streampca.sources.formats import detect_file_format
from streampca.stats.preprocessing import count_preselection_steps

# The row count used for a stream, whose length is unknown until it ends.
UNBOUNDED_ROWS = 2**62


def select_rows(rows: Any, total_rows: int) -> RowSet:
    if rows is None:
        return RowSet.from_bounds(0, total_rows)
    if isinstance(rows, range):
        rows = slice(rows.start, rows.stop, rows.step)
    if isinstance(rows, slice):
        return _select_slice(rows, total_rows)
    mask = np.asarray(rows)
    if mask.dtype != bool or mask.ndim != 1:
        raise StreamPCAError(
            f"rows must be a slice or a 1-D boolean mask, but it has dtype {mask.dtype} and shape "
            f"{mask.shape}. For the first n rows, use slice(n)."
        )
    if total_rows != UNBOUNDED_ROWS:
        check_length("rows is a mask of", len(mask), total_rows)
    return RowSet.from_mask(mask)


def _select_slice(rows: slice, total_rows: int) -> RowSet:
    try:
        bounds = [operator.index(bound) for bound in (rows.start, rows.stop) if bound is not None]
        selected = range(total_rows)[rows]
    except (TypeError, ValueError) as error:
        raise StreamPCAError(f"rows={rows} is not a valid slice: {error}.") from None
    if selected.step < 0:
        raise StreamPCAError(f"rows={rows} has a negative step. The step must be positive.")
    if total_rows == UNBOUNDED_ROWS and min(bounds, default=0) < 0:
        raise StreamPCAError(
            f"rows={rows} counts from the end of a stream, whose length is unknown."
        )
    return RowSet.from_range(selected)


def check_length(subject: str, length: int, row_count: int) -> None:
    if length != row_count:
        raise StreamPCAError(f"{subject} {length:,} entries, but the data has {row_count:,} rows.")


def split_rows(
    infos: Sequence[SourceInfo], requested: Sequence[RowSet], part: tuple[int, int]
) -> list[RowSet]:
    """Each source's rows in one of n parts. Every process derives the same split from metadata."""
    part_index, part_count = part
    extent = sum(rows.stop - rows.start for rows in requested)
    selected, preceding = [], 0
    for info, rows in zip(infos, requested, strict=True):
        bounds, chunks = [], info.chunks
        for index in part_index, part_index + 1:
            bound = rows.start + extent * index // part_count - preceding
            # A chunk is split only if there are more parts than chunks.
            if (
                info.is_chunked
                and rows.start < bound < rows.stop
                and chunks.get_size(chunks.find_chunk(bound)) * part_count <= extent
            ):
                bound = chunks.find_nearest_offset(bound)
            bounds.append(bound)
        selected.append(rows.clip(*bounds))
        preceding += rows.stop - rows.start
    return selected


def select_features(
    source: Source, options: Options, weight_column: str | None, fitted: Features | None = None
) -> Features:
    """``fitted`` are the features of a state that these options should select again."""
    info, schema = source.info, source.info.schema
    all_columns = Features.from_count(schema.column_count, schema.names)
    excluded = resolve_columns(
        () if options.exclude is None else options.exclude, schema, "exclude"
    )
    if options.columns is None:
        numeric = (
            schema.table.get_default_features(excluded, info.label, fitted)
            if schema.table and fitted
            else schema.get_default_features(excluded, info.label)
        )
        positions = all_columns.select_columns(numeric.positions, None)
    else:
        numeric = schema.get_numeric_features()
        positions = resolve_columns(options.columns, schema, "columns")
    if weight_column is not None:
        excluded = np.append(excluded, all_columns.resolve_columns(weight_column, "weights"))
    features = all_columns.take(positions[~np.isin(positions, excluded)])
    unused_names = numeric.left_out
    if unused_names and options.columns is not None:
        used_names = set(map(features.get_label, range(features.count)))
        unused_names = tuple(name for name in unused_names if name not in used_names)
    if not features.count:
        raise _create_no_columns_error(info, numeric, unused_names)
    is_default = options.columns is None and fitted is None
    if is_default and schema.table and implements(source, Previewable):
        check_unused_fields(schema.table, features, excluded, source.read_sample, info.label)
    is_selected = options.columns is not None
    return replace(features, left_out=unused_names, grid=schema.grid, is_selected=is_selected)


def suggest_csv_options(locations: Sequence[str]) -> str:
    """A sentence for an error message if any of ``locations`` is a CSV file, or else ""."""
    has_csv = any(detect_file_format(location, named=True) == "csv" for location in locations)
    return "If the layout was misdetected, specify it with csv_options=." if has_csv else ""


def _create_no_columns_error(
    info: SourceInfo, numeric: Features, unused_names: Sequence[str]
) -> StreamPCAError:
    cause = "No column is selected from" if numeric.count else "No numeric column is in"
    sentences = [f"{cause} {info.label}."]
    if unused_names and (table := info.schema.table):
        sentences.append(f"Not used: {format_list([*map(repr, unused_names)])}.")
        ragged = [field.name for field in table.fields if field.non_numeric_type == RAGGED_LISTS]
        sentences += [
            f"{name!r} contains {RAGGED_LISTS}: give them one length." for name in ragged[:1]
        ]
        if advice := suggest_csv_options([info.location or ""]):
            sentences.append(advice)
        sentences.append("To use an identifier, or numbers stored as text, name it in columns=.")
    return StreamPCAError(" ".join(sentences))


def map_features(
    info: SourceInfo, columns: Any, fitted: Features, preprocess: tuple[str, ...]
) -> Features:
    """The source's ``columns``, in the order of the ``fitted`` features that they stand for."""
    schema = info.schema
    all_columns = Features.from_count(schema.column_count, schema.names)
    selected = all_columns.take(resolve_columns(columns, schema, "columns"))
    if selected.count != fitted.count:
        raise StreamPCAError(
            f"columns selects {format_count(selected.count, 'column')} of {info.label}, but the "
            f"model has {format_count(fitted.count, 'feature')}. Pass one for each, in order."
        )
    names, fitted_names = [*(selected.names or ())], [*(fitted.names or ())]
    # Matching by name and matching by order would give different scores.
    if names != fitted_names and {*names} == {*fitted_names}:
        raise StreamPCAError(
            f"columns selects {format_list([*map(repr, names)])} of {info.label}, which are the "
            f"model's features {format_list([*map(repr, fitted_names)])} in another order. To "
            "match them by name, omit columns. To exchange them, rename them in the data."
        )
    numeric = schema.get_numeric_features()
    if count_preselection_steps(preprocess):
        # Raises unless the row totals are over as many columns as they were in the fit.
        fitted.locate_total_columns(numeric, None, info.label)
    return replace(
        selected, left_out=numeric.left_out, is_l2_subset=fitted.is_l2_subset, is_selected=True
    )


def resolve_columns(columns: Any, schema: SourceSchema, option: str) -> IndexArray:
    """The positions of names, pandas labels, column groups, positions, a slice or a mask."""
    all_columns = replace(Features.from_count(schema.column_count, schema.names), grid=schema.grid)
    if isinstance(columns, slice) or getattr(columns, "dtype", None) == np.dtype(bool):
        return all_columns.resolve_columns(columns, option)
    keys = [columns] if isinstance(columns, str) or not hasattr(columns, "__iter__") else [*columns]
    expanded: list[Any] = []
    names = set(schema.names or ())
    for key in schema.table.resolve_labels(keys, option) if schema.table else keys:
        group = schema.get_column_group(key) if isinstance(key, str) and key not in names else None
        expanded += [key] if group is None else group.tolist()
    return all_columns.resolve_columns(expanded, option)
