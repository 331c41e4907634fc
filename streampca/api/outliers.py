"""The model's methods for outlier detection, and the scan that they share with the command line."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Unpack, cast, overload

import numpy as np

from streampca.api.labeled import compute_scores
from streampca.api.result_types import (
    ArrayResult,
    DataArray,
    LabeledSource,
    NumPyResult,
    PreservedArray,
)
from streampca.decomposition.model import Decomposition
from streampca.errors import StreamPCAError
from streampca.execution.planning.applicability import check_variable_applies
from streampca.execution.planning.job import Job
from streampca.execution.planning.opening import open_aligned_job
from streampca.filesystem.location import Location
from streampca.incremental.cursor import open_cursor_job
from streampca.monitoring.distances import Distances, compute_control_limits, resolve_alpha
from streampca.monitoring.limits import ControlLimits
from streampca.monitoring.outliers import Outlier, OutlierHeap, OutlierReport, find_outliers
from streampca.options import ApplyKeywords, Options, PathLike, TransformKeywords, parse_options
from streampca.sources.discovery import is_xarray


class OutlierMethods(Decomposition):
    """The methods of `PCAModel` that detect outliers."""

    @overload
    def monitor(
        self,
        source: Any,
        out: PathLike,
        *,
        overwrite: bool = False,
        **options: Unpack[TransformKeywords],
    ) -> None: ...
    @overload
    def monitor(
        self, source: LabeledSource, out: None = None, **options: Unpack[TransformKeywords]
    ) -> DataArray: ...
    @overload
    def monitor[T: PreservedArray](
        self, source: T, out: None = None, **options: Unpack[TransformKeywords]
    ) -> T: ...
    @overload
    def monitor(
        self, source: Any, out: None = None, **options: Unpack[TransformKeywords]
    ) -> NumPyResult: ...
    def monitor(
        self,
        source: Any,
        out: PathLike | None = None,
        *,
        overwrite: bool = False,
        **options: Unpack[TransformKeywords],
    ) -> ArrayResult | None:
        """Compute each row's squared reconstruction error, Hotelling's T² and Mahalanobis distance.

        Parameters
        ----------
        source, out, overwrite, **options
            As for `transform`.

        Returns
        -------
        array of float64, shape (n, 3), or None
            The three statistics, in the array type that `transform` returns. The distance is NaN
            if the model has no moments, or too few rows to span its columns.

        Raises
        ------
        StreamPCAError, TypeError
            As for `transform`.

        Examples
        --------
        >>> import streampca as sp
        >>> sp.pca([[-2, -1], [-2, 1], [2, -1], [2, 1]], 1).monitor([[6, 4]]).round(9)
        array([[16.,  9.,  5.]])
        """
        parsed_options = parse_options(options, TransformKeywords)
        distances = Distances.from_model(self, parsed_options.memory)
        result = compute_scores(
            distances, self.state, source, out, np.float64, parsed_options, overwrite=overwrite
        )
        if is_xarray(result):
            result = result.rename({result.dims[-1]: "statistic"}).rename("monitor")
            result = result.assign_coords(statistic=list(distances.names))
        return cast("ArrayResult | None", result)

    def control_limits(self, alpha: float | None = None) -> ControlLimits:
        """Compute the limits on the statistics of `monitor` above which a row is an outlier.

        Parameters
        ----------
        alpha : float, optional
            The probability that a row from the fitted normal distribution exceeds any limit. The
            default is 0.01 divided by the number of rows fitted, and at most one in a million.

        Returns
        -------
        ControlLimits
            The limits ``error``, ``t2`` and ``mahalanobis``.

        Raises
        ------
        StreamPCAError
            If ``alpha`` is not between 0 and 1.

        Examples
        --------
        >>> import numpy as np, streampca as sp
        >>> model = sp.pca(np.random.default_rng(0).normal(size=(1000, 4)), 2)
        >>> round(model.control_limits(0.01).t2)
        12
        """
        return compute_control_limits(self, resolve_alpha(alpha, self))

    def odd_rows(
        self,
        source: Any,
        *,
        alpha: float | None = None,
        since: PathLike | None = None,
        most: int = 1000,
        **options: Unpack[ApplyKeywords],
    ) -> OutlierReport:
        """Find the outliers: rows that exceed a control limit or differ in a constant column.

        Parameters
        ----------
        source : source
            Shape (n, p), as for `transform`.
        alpha : float, optional
            As for `control_limits`. The default is lower if more rows are scored than were fitted.
        since : str or path-like, optional
            A cursor file, created on first use. Only the rows that it does not record are scored.
        most : int, default 1000
            The maximum number of outliers to return. All are counted.
        **options
            As for `transform`, except ``keep`` and ``checkpoint``.

        Returns
        -------
        OutlierReport
            The counts, the limits, and the most severe outliers with their contributing features.

        Raises
        ------
        StreamPCAError
            If ``alpha`` or ``most`` is out of range, ``since`` is not a cursor file, or a source
            that it records has changed; or as for `transform`.
        TypeError
            If an option is unknown.

        Examples
        --------
        >>> import numpy as np, streampca as sp
        >>> rows = np.random.default_rng(0).normal(size=(1000, 4))
        >>> model = sp.pca(rows, 2)
        >>> rows[17, 3] += 20
        >>> [(outlier.row, outlier.blame[0].feature) for outlier in model.odd_rows(rows).rows]
        [(17, '3')]
        """
        parsed_options, most_severe = parse_options(options, ApplyKeywords), OutlierHeap(most)
        with score_source(self, source, since, alpha, parsed_options, most_severe.add) as report:
            report.rows = most_severe.to_list()
        return report


@contextmanager
def score_source(
    model: Decomposition,
    source: Any,
    since: PathLike | None,
    alpha: float | None,
    options: Options,
    on_outlier: Callable[[Outlier], None],
) -> Iterator[OutlierReport]:
    """Pass each outlier to ``on_outlier`` in row order, and yield the totals.

    The cursor ``since`` advances when the context exits, so rows that could not be reported are
    scored again.
    """
    resolve_alpha(alpha, model)
    check_variable_applies(options, source)
    if options.checkpoint is not None:
        raise StreamPCAError(
            "Outlier detection does not support checkpoint. To record its position, pass a cursor "
            "file as since."
        )
    job_context: AbstractContextManager[tuple[Job, list[str]]]
    if since is None:
        job_context = nullcontext((open_aligned_job(source, options, model.state), []))
    else:
        cursor = Location.parse(since, options.storage_options)
        job_context = open_cursor_job(cursor, source, model.state, options)
    with job_context as (job, deferred):
        report = find_outliers(model, job, alpha, options, on_outlier)
        report.left = deferred
        yield report
