"""Opening a source for a fit. The functions, the estimator and the command line share this."""

from collections.abc import Callable, Mapping
from typing import Any

from streampca.api.model import PCAModel
from streampca.decomposition.pca_options import PCAOptions
from streampca.decomposition.scaling import resolve_feature_weights
from streampca.decomposition.solvers.scatter import solve_moments
from streampca.decomposition.solvers.selection import fit_job, is_scatter_only
from streampca.execution.planning.applicability import check_variable_applies
from streampca.execution.planning.job import Job
from streampca.execution.planning.opening import open_job
from streampca.execution.tasks.in_memory import accumulate_small_array
from streampca.options import Options, parse_options
from streampca.sources.discovery import peek_source
from streampca.stats.settings import Settings, create_settings


def prepare_job(source: Any, keywords: Mapping[str, Any]) -> tuple[Job, Options]:
    """Parse the options and open the source, without reading any row."""
    options = parse_options(keywords)
    check_variable_applies(options, source)
    return open_job(source, options, create_settings(options)), options


def fit_source(
    source: Any,
    options: Options,
    settings: Settings,
    pca_options: PCAOptions,
    solver: str,
    check_job: Callable[[Job], None] | None = None,
) -> PCAModel:
    """Fit a model. ``check_job`` can reject the opened job before any row is read."""
    check_variable_applies(options, source)
    if solver in ("auto", "scatter") and (
        moments := accumulate_small_array(source, options, settings)
    ):
        return PCAModel.from_decomposition(solve_moments(moments, pca_options))
    source, _ = peek_source(source)
    job = open_job(source, options, settings)
    if check_job:
        check_job(job)
    # Options that cannot apply to these features are rejected before the pass.
    pca_options.check_feature_count(job.features.count)
    resolve_feature_weights(pca_options, job.features)
    if not is_scatter_only(job, solver) and job.row_count is None:
        job = open_job(source, options, settings, count_rows=True)
    return PCAModel.from_decomposition(fit_job(job, options, pca_options, solver))
