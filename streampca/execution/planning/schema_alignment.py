"""Locating a job's features among the columns of each source."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from streampca.array_types import IndexArray
from streampca.errors import StreamPCAError
from streampca.execution.planning.job import JobInput, WeightSource
from streampca.schema.features import Features
from streampca.schema.row_set import RowSet
from streampca.sources.base import Source, SourceInfo
from streampca.sources.capabilities import prepare_columns, resolve_kept_columns
from streampca.stats.preprocessing import PreprocessingPipeline, count_preselection_steps


@dataclass(frozen=True)
class SchemaAligner:
    """``owner`` names the model or source that ``features`` came from, for error messages."""

    features: Features
    owner: str
    preprocess: tuple[str, ...]
    forbid_extra_columns: bool
    # The number of columns that a source without column names must have, if that is fixed.
    column_count: int | None = None
    keep: Sequence[Any] = ()

    def create_input(
        self,
        input_index: int,
        source: Source,
        requested_rows: RowSet,
        rows: RowSet,
        weights: tuple[WeightSource, ...],
    ) -> JobInput:
        info = source.info
        weight_column = weights[0].columns if weights and weights[0].source is source else None
        try:
            columns, preprocessing = self._plan_columns(info)
            kept = resolve_kept_columns(source, self.keep) if self.keep else ()
            source = prepare_columns(source, columns, weight_column, kept)
        except StreamPCAError:
            # A table without rows contributes nothing, so its columns need not match.
            if info.row_count or not info.schema.names:
                raise
            return JobInput(input_index, source, np.empty(0, np.intp), requested_rows, rows)
        if weight_column is not None:
            weights = (WeightSource(source, weight_column, 0),)
        return JobInput(
            input_index, source, columns, requested_rows, rows, weights, None, preprocessing, kept
        )

    def _plan_columns(
        self, info: SourceInfo
    ) -> tuple[IndexArray | None, PreprocessingPipeline | None]:
        """The columns to read, and the preprocessing that turns them into the features."""
        columns, selection = self._locate_features(info), None
        if self.features.is_l2_subset:
            raise StreamPCAError(
                f'{self.owner} has only some of the columns that preprocess="l2" normalized its '
                "rows by. Fit it again with columns=."
            )
        if not self.preprocess:
            return columns, None
        if count_preselection_steps(self.preprocess):
            table = info.schema.table
            numeric = (
                table.get_numeric_features(self.features)
                if table
                else info.schema.get_numeric_features()
            )
            columns, selection = self.features.locate_total_columns(numeric, columns, info.label)
        return columns, PreprocessingPipeline(self.preprocess, selection)

    def _locate_features(self, info: SourceInfo) -> IndexArray | None:
        features, schema = self.features, info.schema
        if features.grid and schema.grid and schema.column_count == features.source_column_count:
            order = features.grid.find_permutation(schema.grid, info.label, self.owner)
            if order is not None:
                return order if features.positions is None else order[list(features.positions)]
        dims = schema.grid and schema.grid.dims
        if info.row_count == 1 and dims and features.grid and dims[1:] == features.grid.dims:
            raise StreamPCAError(
                f"{info.label} is one sample, as a variable with a scalar time is, but the samples "
                f"of {self.owner} lack its dimension {dims[0]!r}. Fit a new state. To take the "
                "samples along that dimension, pass sample_dims=0 to the fit and to transform."
            )
        has_names = schema.names is not None and features.names is not None
        if not has_names and self.column_count not in (None, schema.column_count):
            raise StreamPCAError(
                f"{info.label} has {schema.column_count} features, but {self.owner} has "
                f"{self.column_count}."
            )
        numeric = schema.get_numeric_features()
        if has_names and self.forbid_extra_columns:
            features.check_no_extra_columns(numeric.names, info.label, self.owner)
        if schema.table:
            return schema.table.locate_features(features, info.label, self.owner)
        return features.locate_in_table(numeric, schema.names, info.label, self.owner)
