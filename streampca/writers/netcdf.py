"""Scores in a NetCDF-4 file, with the coordinates of their samples."""

import math
import os
from contextlib import suppress
from typing import Any

import h5netcdf
import numpy as np

from streampca.errors import ReadError
from streampca.filesystem.atomic import replace_file, sync_path, translate_write_errors
from streampca.filesystem.markers import mark_netcdf
from streampca.filesystem.temporary import get_temporary
from streampca.schema.row_set import RowSet
from streampca.sources.arrays.axes import Axes
from streampca.sources.arrays.npy import open_file
from streampca.sources.formats import OpenRequest
from streampca.writers.arrays import NpyWriter
from streampca.writers.sample_coords import SampleCoords, create_unlabeled_coords, get_component_dim


class NetcdfWriter(NpyWriter):
    """HDF5 allows only one writer, so the tasks write a .npy file that `commit` converts."""

    # None for a stream.
    labels: SampleCoords | None = None

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"labels": None}

    def commit(self) -> None:
        path = get_temporary(self.output, self.layout.tag, "partial").path
        try:
            with translate_write_errors(self.output):
                self._convert_scores(path)
                mark_netcdf(path, "scores")
                sync_path(path)
                replace_file(path, self.output.path)
        finally:
            with suppress(FileNotFoundError):
                os.remove(path)
        self.discard()

    def _convert_scores(self, path: str) -> None:
        scores = open_file(self.temporary, OpenRequest())
        row_count = scores.info.row_count
        coords, sizes = self.labels or create_unlabeled_coords(row_count)
        if math.prod(sizes.values()) != row_count:
            raise ReadError(
                f"The data changed in size while {self.output.label} was being written. "
                "Run again when the source is no longer being modified."
            )
        dim = get_component_dim({*sizes, *coords.variables})
        axes = Axes((*sizes.values(), self.column_count), tuple(range(len(sizes))))
        coords = coords.assign_coords({dim: np.arange(self.column_count)})
        coords.to_netcdf(path, engine="h5netcdf")
        with h5netcdf.File(path, "a") as file:
            for name in sizes.keys() - file.dimensions.keys():
                file.dimensions[name] = sizes[name]
            # NetCDF has no float16.
            dtype = np.promote_types(self.dtype, np.float32)
            target = file.create_variable("scores", (*sizes, dim), dtype, fillvalue=np.nan)
            if "coordinates" in file.attrs:
                target.attrs["coordinates"] = file.attrs.pop("coordinates")
            for start, stop, values in scores.read_batches(RowSet.from_bounds(0, row_count), None):
                for box in axes.iterate_boxes(start, stop):
                    shape = [axis_slice.stop - axis_slice.start for axis_slice in box]
                    part, values = np.split(values, [math.prod(shape[:-1])])
                    target[box] = part.reshape(shape)
