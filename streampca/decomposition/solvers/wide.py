"""Running the Gram or Krylov solver: one pass for the mean and scale, then the solver's own."""

import hashlib
from dataclasses import asdict
from typing import Any

import numpy as np

from streampca.decomposition.feature_weights import FeatureWeights
from streampca.decomposition.model import Decomposition
from streampca.decomposition.pca_options import PCAOptions
from streampca.decomposition.projection import Centering
from streampca.decomposition.scaling import compute_scaling
from streampca.decomposition.solvers.caching_task import CachingTask
from streampca.decomposition.solvers.gram import GramSolver
from streampca.decomposition.solvers.krylov import KrylovSolver
from streampca.decomposition.solvers.products import RowScaling
from streampca.decomposition.solvers.row_cache import RowCache
from streampca.decomposition.solvers.scatter import count_required_eigenpairs, create_decomposition
from streampca.execution.checkpoint import Checkpoint, open_checkpoint
from streampca.execution.executors.selection import open_executor
from streampca.execution.planning.budget import MemoryBudget
from streampca.execution.planning.devices import select_job_backend
from streampca.execution.planning.job import Job
from streampca.execution.planning.row_order import pin_row_order
from streampca.execution.signals import apply_steps
from streampca.execution.tasks.moments import compute_moments, create_scatter_task
from streampca.linalg.eigen import solve_nonconstant_columns
from streampca.linalg.thin.products import KernelTeam
from streampca.linalg.threads import ThreadTeam
from streampca.machine import get_usable_cores
from streampca.options import Options
from streampca.stats.moments import Moments


def fit_wide(
    job: Job, options: Options, pca_options: PCAOptions, solver: str, cache_bytes: int
) -> Decomposition:
    """Unless ``cache_bytes`` is 0, the first pass keeps the rows in at most that much memory."""
    job = pin_row_order(job, options) if solver == "gram" else job
    cache = RowCache(job, cache_bytes) if cache_bytes else None
    parameters = _describe_parameters(job, pca_options)
    with open_checkpoint(job, options, "wide", solver=solver, **parameters) as checkpoint:
        if checkpoint:
            checkpoint.check_settings(job.settings)
            checkpoint.resume_job(job)
        saved = checkpoint.saved if checkpoint else None
        # The solver's arrays are saved only once the first pass is complete.
        if saved and saved.arrays:
            state = saved.moments
        else:
            task = create_scatter_task(job, options.device, diagonal=True)
            if cache:
                is_strict = job.settings.missing == "error"
                task = CachingTask(**vars(task), cache=cache, allows_deferral=is_strict)
            state = compute_moments(job, options, checkpoint, diagonal=True, task=task)
        return _run_solver(job, options, pca_options, solver, state, checkpoint, cache)


def _run_solver(
    job: Job,
    options: Options,
    pca_options: PCAOptions,
    name: str,
    state: Moments,
    checkpoint: Checkpoint | None,
    cache: RowCache | None,
) -> Decomposition:
    count, scaling = (
        count_required_eigenpairs(state, pca_options),
        compute_scaling(state, pca_options),
    )
    unmasked, budget = np.flatnonzero(~state.masked), MemoryBudget.from_option(options.memory)
    if name == "gram" and pca_options.count:
        # The next variance tightens the control limit on a row's reconstruction error.
        count = min(count + 1, len(unmasked))
    nonzero_count = min(count, int(np.count_nonzero(scaling.squares)))
    row_scaling = RowScaling(
        Centering.from_state(state.scatter_state, job.settings.missing, pca_options.center),
        np.where(state.masked, 0.0, 1.0 if scaling.factors is None else scaling.factors),
        drops_rows=job.settings.missing == "drop" and state.dropped > 0,
        device=_choose_product_device(job, options),
    )
    if cached := cache.finish(state, row_scaling) if cache and nonzero_count else None:
        row_scaling = cached.scaling
    team = (KernelTeam if cached else ThreadTeam)(options.workers or get_usable_cores())
    with open_executor(job, options, is_single_pass=False) as executor:
        solver: Any
        if name == "gram" or not nonzero_count:
            rank = min(nonzero_count, state.count - pca_options.center)
            has_unit_weights = not (state.dropped or job.settings.weights)
            solver = GramSolver(
                job, executor, row_scaling, rank, budget, has_unit_weights, team, cached
            )
        else:
            solver = KrylovSolver(
                job, executor, row_scaling, scaling.squares, nonzero_count, budget, team, cached
            )
        if checkpoint and checkpoint.saved and checkpoint.saved.arrays:
            solver.restore_state(checkpoint.saved.arrays)
        save = (lambda: checkpoint.save(state, solver.serialize_state())) if checkpoint else None
        apply_steps(solver.iterate_steps(), solver.apply_step, save, options.checkpoint_every)
        eigenpairs = solve_nonconstant_columns(
            scaling.squares[unmasked],
            count,
            lambda columns, pair_count: solver.find_eigenpairs(unmasked[columns], pair_count),
        )
    residuals = np.r_[getattr(solver, "residuals", []), np.zeros(count)][:count]
    return create_decomposition(
        state,
        pca_options,
        scaling,
        *eigenpairs,
        solver=name,
        passes=1 if cached else 1 + solver.step_count,
        residuals=residuals if name == "krylov" else None,
    )


def _choose_product_device(job: Job, options: Options) -> object:
    """Sparse rows are multiplied on the CPU, and device arrays by default on their device."""
    if any(each.source.info.schema.density is not None for each in job.inputs):
        return "cpu"
    return select_job_backend(job, None) if options.device is None else options.device


def _describe_parameters(job: Job, pca_options: PCAOptions) -> dict[str, Any]:
    """What a resumed run must share with the first, beyond its sources and settings."""

    def compute_digest(text: str) -> str:
        return hashlib.sha256(text.encode()).hexdigest()[:12]

    # The text that is hashed is part of the checkpoint format.
    weights = pca_options.feature_weights
    if isinstance(weights, FeatureWeights):
        weights_text = (
            f"FeatureWeights(cells={weights.buffer!r}, shape={weights.shape!r}, "
            f"dims={weights.dims!r}, labels={weights.labels!r})"
        )
    else:
        weights_text = repr(weights)
    selected = job.features.names or job.features.positions
    return asdict(pca_options) | {
        "feature_weights": weights and compute_digest(weights_text),
        "columns": compute_digest(repr(selected)) if selected else "all",
    }
