"""The output of the score and compare commands."""

import math
from tempfile import SpooledTemporaryFile

import click
import numpy as np

from streampca.cli.summary import format_json, format_table, get_common_fields
from streampca.decomposition.display import MAX_DISPLAYED_COMPONENTS, find_largest_indices
from streampca.decomposition.model import Decomposition
from streampca.formatting import escape_unprintable, format_count
from streampca.monitoring.drift import Comparison
from streampca.monitoring.outliers import FeatureContribution, Outlier, OutlierHeap, OutlierReport
from streampca.stats.display import format_feature_name, format_headline

_STATISTIC_LABELS = {"error": "error", "t2": "T²", "mahalanobis": "distance"}


class OutlierPrinter:
    """Spools outliers to disk, so that memory is bounded and a failed run prints none."""

    def __init__(self, model: Decomposition, top: int | None, as_json: bool) -> None:
        self._model, self._as_json = model, as_json
        self._most_severe = OutlierHeap(top) if top else None
        self._spool = SpooledTemporaryFile(2**18, "w+", encoding="utf-8")  # noqa: SIM115
        self._separator = ""

    def add(self, outlier: Outlier) -> None:
        (self._most_severe.add if self._most_severe else self._write_outlier)(outlier)

    def print_report(self, report: OutlierReport) -> None:
        for outlier in self._most_severe.to_list() if self._most_severe else ():
            self._write_outlier(outlier)
        if self._as_json:
            totals = {name: value for name, value in vars(report).items() if name != "rows"}
            fields = get_common_fields(self._model) | totals | {"limits": report.limits._asdict()}
            click.echo(format_json(fields).removesuffix("}") + ', "odd_rows": [', nl=False)
        self._spool.seek(0)
        while text := self._spool.read(2**16):
            click.echo(text, nl=False)
        click.echo("]}" if self._as_json else _format_totals(report))

    def close(self) -> None:
        self._spool.close()

    def _write_outlier(self, outlier: Outlier) -> None:
        if self._as_json:
            self._spool.write(self._separator + _format_outlier_json(outlier))
            self._separator = ", "
        else:
            self._spool.write(_format_outlier_text(self._model, outlier))


def _format_outlier_json(outlier: Outlier) -> str:
    return format_json(
        outlier._asdict() | {"blame": [contribution._asdict() for contribution in outlier.blame]}
    )


def _format_outlier_text(model: Decomposition, outlier: Outlier) -> str:
    def format_contribution(contribution: FeatureContribution) -> str:
        name = (
            contribution.feature if model.state.features.names else f"column {contribution.feature}"
        )
        if math.isinf(contribution.sigmas):
            return f"{name} was constant and moved by {contribution.deviation:+.4g}"
        return f"{name} {contribution.sigmas:+.3g} sd"

    exceeded = [
        f"{_STATISTIC_LABELS[name]} {getattr(outlier, name):.4g}"
        for name in outlier.causes
        if name in _STATISTIC_LABELS
    ]
    line = (
        f"{outlier.source} row {outlier.row}: {', '.join(map(format_contribution, outlier.blame))}"
    )
    return escape_unprintable(line + f" ({', '.join(exceeded)})" * bool(exceeded)) + "\n"


def _format_totals(report: OutlierReport) -> str:
    skipped = f" {format_count(report.skipped, 'row')} skipped, missing or not stored."
    if not (report.count or report.skipped):
        return "No new rows."
    limits = [
        f"{_STATISTIC_LABELS[name]} {limit:.4g}"
        if math.isfinite(limit)
        else f"none for {_STATISTIC_LABELS[name]}"
        for name, limit in report.limits._asdict().items()
    ]
    return (
        f"Scored {format_count(report.count, 'row')}: {format_count(report.n_odd, 'outlier')}."
        f"{skipped * (report.skipped > 0)}\n"
        f"Limits at --alpha {report.alpha:.2g}: {', '.join(limits)}."
    )


def format_comparison_json(
    first: Decomposition, second: Decomposition, comparison: Comparison
) -> str:
    fields = {name: np.asarray(value).tolist() for name, value in vars(comparison).items()}
    degrees = {"angles_degrees": np.degrees(comparison.angles).tolist()}
    return format_json(
        get_common_fields(first) | {"other": get_common_fields(second)} | fields | degrees
    )


def format_comparison_text(
    first: Decomposition, second: Decomposition, comparison: Comparison
) -> str:
    lines = [
        f"First: {format_headline(first.state)}",
        f"Second: {format_headline(second.state)}",
        "",
    ]
    angles = [f"{angle:.2f}°" for angle in np.degrees(comparison.angles[:MAX_DISPLAYED_COMPONENTS])]
    lines.append(f"Principal angles, largest first: {', '.join(angles) or 'none'}")
    if len(comparison.angles) == np.count_nonzero(~np.isnan(comparison.mean_shift)):
        lines.append("With every component kept, all are 0. Pass -k to compare the leading ones.")
    table = [
        (
            str(index + 1),
            f"{math.degrees(angle):.2f}°",
            f"× {comparison.variance_change[index]:.4g}",
        )
        for index, angle in enumerate(comparison.component_angles[:MAX_DISPLAYED_COMPONENTS])
    ]
    lines += ["", *format_table([("component", "angle", "variance"), *table])]
    lines += ["", f"The mean moved by {comparison.mean_distance:.6g}."]
    shifts = [
        (
            f"{comparison.mean_shift[column]:+.6g}",
            f"{sigmas:+.3g}" if math.isfinite(sigmas) else "was constant",
            format_feature_name(first.state.features, column),
        )
        for column in find_largest_indices(comparison.mean_shift_sigmas, 5).tolist()
        if (sigmas := comparison.mean_shift_sigmas[column])
    ]
    if shifts:
        lines += format_table([("shift", "in std. dev.", "feature"), *shifts])
    return "\n".join(lines)
