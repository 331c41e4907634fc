"""Solving a state again. Its saved solving options apply unless the caller overrides them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from streampca.api.model import PCAModel
from streampca.backends.selection import select_backend
from streampca.decomposition.pca_options import PCAOptions
from streampca.decomposition.scaling import resolve_feature_weights
from streampca.decomposition.serialization import Savable, get_moments, get_pca_options
from streampca.decomposition.solvers.scatter import solve_moments
from streampca.decomposition.solvers.selection import validate_solver
from streampca.errors import StreamPCAError
from streampca.execution.executors.threads import ThreadExecutor
from streampca.execution.planning.budget import MemoryBudget
from streampca.linalg.eigen import estimate_eigensolver_bytes
from streampca.options import RESOURCE_OPTIONS, Options

_STATE_OPTIONS = {*RESOURCE_OPTIONS, "columns", "exclude"} - {"client"}


def resolve_pca_options(saved: Sequence[PCAOptions], overrides: Mapping[str, Any]) -> PCAOptions:
    """Return the ``saved`` options with ``overrides``, or raise if the others conflict."""
    first, *others = [replace(each, **overrides) for each in saved or [PCAOptions()]]
    for name, value in vars(first).items():
        if any(getattr(other, name) != value for other in others):
            raise StreamPCAError(
                f"The states were fitted with different values of {name}. Fit them with the same "
                "options, pass that option to 'streampca merge', or merge the .moments of the "
                "models and pass the options to pca."
            )
    return first


def solve_state(
    state: Savable, overrides: Mapping[str, Any], options: Options, solver: str = "auto"
) -> PCAModel:
    """``overrides`` has only the solving options that were given."""
    if validate_solver(solver) not in ("auto", "scatter"):
        raise StreamPCAError(
            f'solver="{solver}" applies when data is read, not to saved moments. Omit it.'
        )
    options.refuse_all_except(_STATE_OPTIONS, "applies when data is read, not to saved moments")
    moments = replace(get_moments(state), pca_options=None)
    pca_options = replace(get_pca_options(state) or PCAOptions(), **overrides)
    if options.columns is not None or options.exclude is not None:
        selected = moments.features.select_columns(options.columns, options.exclude)
        if "feature_weights" not in overrides and pca_options.feature_weights != "coslat":
            # Saved weights belong to the saved features, whichever of them are selected.
            weights = resolve_feature_weights(pca_options, moments.features)
            if weights is not None:
                pca_options = replace(pca_options, feature_weights=weights[selected])
        moments = moments.select(selected)
    budget = MemoryBudget.from_option(options.memory)
    required_bytes = estimate_eigensolver_bytes(moments.n_features, pca_options.count)
    if required_bytes > budget.limit:
        raise budget.create_error(required_bytes, "Increase memory, or request fewer components.")
    backend = None if options.device is None else select_backend(options.device)
    with ThreadExecutor(options).limit_driver_threads():
        return PCAModel.from_decomposition(solve_moments(moments, pca_options, backend))
