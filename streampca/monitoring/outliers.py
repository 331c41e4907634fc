"""Outlier detection: finding the rows that exceed a model's control limits."""

import heapq
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import NamedTuple

import numpy as np

from streampca.array_types import Array, FloatArray
from streampca.decomposition.model import Decomposition
from streampca.errors import StreamPCAError
from streampca.execution.planning.job import Job
from streampca.execution.planning.row_order import check_row_order
from streampca.execution.tasks.scan import scan_job
from streampca.monitoring.distances import Distances, compute_control_limits, resolve_alpha
from streampca.monitoring.limits import ControlLimits
from streampca.monitoring.outlier_scorer import CAUSES, RECORD_DTYPE, OutlierScorer, ScoringResult
from streampca.options import Options, validate_count
from streampca.schema.features import Features


class FeatureContribution(NamedTuple):
    """A feature that contributes to an outlier: an element of `Outlier.blame`.

    Attributes
    ----------
    feature : str
        The column name, or its index as a string if the columns have no names.
    deviation : float
        The value minus the fitted mean.
    sigmas : float
        ``deviation`` in fitted standard deviations. Infinite for a constant column.

    Examples
    --------
    >>> import streampca as sp
    >>> sp.pca([[0, 7], [1, 7], [2, 7]], 1).odd_rows([[1, 9]]).rows[0].blame[0]
    FeatureContribution(feature='1', deviation=2.0, sigmas=inf)
    """

    feature: str
    deviation: float
    sigmas: float


class Outlier(NamedTuple):
    """A row that exceeds a control limit or changes a constant column, from `PCAModel.odd_rows`.

    Attributes
    ----------
    source : str
        The label of the source that contains the row, such as its path.
    row : int
        The zero-based row index in that source.
    error, t2, mahalanobis : float
        The statistics of the row, as defined for `PCAModel.monitor`.
    causes : tuple of str
        The names of the exceeded limits, and ``"constant"`` if a constant column changed.
    severity : float
        The largest ratio of a statistic to its limit, with the Mahalanobis ratio squared.
        Infinite if a constant column changed.
    blame : tuple of FeatureContribution
        Up to three features, in order of decreasing contribution.

    Examples
    --------
    >>> import streampca as sp
    >>> outlier = sp.pca([[0, 7], [1, 7], [2, 7]], 1).odd_rows([[1, 7], [1, 8]]).rows[0]
    >>> outlier.row, outlier.causes
    (1, ('error', 'constant'))
    """

    source: str
    row: int
    error: float
    t2: float
    mahalanobis: float
    causes: tuple[str, ...]
    severity: float
    blame: tuple[FeatureContribution, ...]


@dataclass
class OutlierReport:
    """The outliers and row counts that `PCAModel.odd_rows` returns.

    Attributes
    ----------
    limits : ControlLimits
        The limits that were applied.
    alpha : float
        The upper bound on the false positive rate per row.
    left : list of str
        With ``since``, one message for each source that has rows deferred to the next run.
    count : int
        The number of rows scored.
    skipped : int
        The number of rows skipped because of missing values or absent chunks.
    n_odd : int
        The number of outliers, including those that are not in ``rows``.
    rows : list of Outlier
        Up to ``most`` outliers, in order of decreasing severity.

    Examples
    --------
    >>> import streampca as sp
    >>> report = sp.pca([[0, 7], [1, 7], [2, 7]], 1).odd_rows([[1, 7], [1, 8]])
    >>> report.count, report.n_odd, [outlier.row for outlier in report.rows]
    (2, 1, [1])
    """

    limits: ControlLimits
    alpha: float
    left: list[str]
    count: int = 0
    skipped: int = 0
    n_odd: int = 0
    rows: list[Outlier] = field(default_factory=list, repr=False)


def find_outliers(
    model: Decomposition,
    job: Job,
    alpha: float | None,
    options: Options,
    on_outlier: Callable[[Outlier], None],
) -> OutlierReport:
    """Pass each outlier to ``on_outlier`` in row order, and return the totals."""
    check_row_order(job, options, "odd_rows", only_shuffles=True)
    alpha = resolve_alpha(alpha, model, job.row_count)
    report = OutlierReport(compute_control_limits(model, alpha, options.memory), alpha, [])
    if model.total_variance and not np.isfinite(report.limits).any():
        raise StreamPCAError(
            f"The model was fitted to too few rows (count={model.count}) to have control limits. "
            "Refit it with more rows."
        )
    if job.row_count == 0:
        return report
    state, distances = model.state, Distances.from_model(model, options.memory)
    centering = replace(distances.centering, missing=job.settings.missing)
    observed_fraction = np.ones(model.n_features)
    if missing := state.scatter_state.missing_values:
        observed_fraction[missing.imputed] = missing.observed_weight / state.weight
    limits, std = np.array(report.limits), np.sqrt(state.variance(model.ddof))
    scorer = OutlierScorer(replace(distances, centering=centering), limits, observed_fraction)
    read_count = 0

    def report_outliers(result: ScoringResult) -> None:
        nonlocal read_count
        read_count += result.read_count
        report.count += result.scored_count
        for records in result.records:
            report.n_odd += len(records)
            for outlier in _decode_records(records, job, state.features, std):
                on_outlier(outlier)

    sizes = {"matrix_size": distances.value_count, "row_bytes": RECORD_DTYPE.itemsize}
    scan_job(job, scorer, options, report_outliers, **sizes)
    report.skipped = (job.row_count or read_count) - report.count
    return report


def _decode_records(
    records: Array, job: Job, features: Features, std: FloatArray
) -> Iterator[Outlier]:
    with np.errstate(all="ignore"):
        sigmas = records["deviations"] / std[records["columns"]]
    fields = [records[name].tolist() for name in RECORD_DTYPE.names or ()]
    for input_index, row, statistics, causes, severity, *contributions in zip(
        *fields, sigmas.tolist(), strict=True
    ):
        source = job.label if job.stream else job.inputs[input_index].source.info.label
        cause_names = tuple(compress(CAUSES, causes))
        blame = tuple(
            FeatureContribution(features.get_label(column), *deviations)
            for column, *deviations in zip(*contributions, strict=True)
            if column >= 0
        )
        yield Outlier._make([source, row, *statistics, cause_names, severity, blame])


class OutlierHeap:
    """Keeps the ``max_count`` most severe outliers. Ties are in row order."""

    def __init__(self, max_count: int) -> None:
        self._max_count, self._seen_count = validate_count("most", max_count), 0
        self._heap: list[tuple[float, int, Outlier]] = []

    def add(self, outlier: Outlier) -> None:
        self._seen_count += 1
        push = heapq.heappush if len(self._heap) < self._max_count else heapq.heappushpop
        push(self._heap, (outlier.severity, -self._seen_count, outlier))

    def to_list(self) -> list[Outlier]:
        return [outlier for *_, outlier in sorted(self._heap, reverse=True)]
