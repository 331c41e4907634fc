"""The estimator's parameters, and their conversion to the library's options."""

from collections.abc import Mapping
from typing import Any

from sklearn.base import BaseEstimator

from streampca.batches.frames import is_frame
from streampca.decomposition.pca_options import PCAOptions
from streampca.options import (
    DECLARATIONS,
    RESOURCE_OPTIONS,
    AbsentPolicy,
    MissingPolicy,
    Options,
    Precision,
    SolvingOptions,
    get_declarations,
    parse_options,
)
from streampca.stats.settings import SAVED_OPTIONS, Settings

_SOLVING_OPTIONS = tuple(get_declarations(SolvingOptions))
_PASS_OPTIONS = ("absent", *RESOURCE_OPTIONS)


class EstimatorParameters(BaseEstimator):  # type: ignore[misc]
    """scikit-learn reads the parameters from this signature, so it cannot be generated."""

    def __init__(
        self,
        n_components: int | float | str | None = None,
        *,
        whiten: bool = False,
        standardize: bool = False,
        center: bool = True,
        ddof: float = 1,
        solver: str = "auto",
        feature_weights: Any = None,
        variable: str | None = None,
        sample_dims: Any = None,
        csv_options: Mapping[str, Any] | None = None,
        allow_duplicate_times: bool = False,
        columns: Any = None,
        exclude: Any = None,
        preprocess: Any = None,
        window: int | None = None,
        half_life: float | None = None,
        precision: Precision = "double",
        missing: MissingPolicy = "error",
        absent: AbsentPolicy = "error",
        workers: int | None = None,
        memory: int | str | None = None,
        client: Any = None,
        device: Any = None,
        storage_options: Mapping[str, Any] | None = None,
        progress: bool | None = None,
        copy: bool = True,
        batch_size: int | None = None,
        svd_solver: str = "auto",
        tol: float = 0.0,
        iterated_power: int | str = "auto",
        n_oversamples: int = 10,
        power_iteration_normalizer: str = "auto",
        random_state: Any = None,
    ) -> None:
        self.n_components = n_components
        self.whiten = whiten
        self.standardize = standardize
        self.center = center
        self.ddof = ddof
        self.solver = solver
        self.feature_weights = feature_weights
        self.variable = variable
        self.sample_dims = sample_dims
        self.csv_options = csv_options
        self.allow_duplicate_times = allow_duplicate_times
        self.columns = columns
        self.exclude = exclude
        self.preprocess = preprocess
        self.window = window
        self.half_life = half_life
        self.precision = precision
        self.missing = missing
        self.absent = absent
        self.workers = workers
        self.memory = memory
        self.client = client
        self.device = device
        self.storage_options = storage_options
        self.progress = progress
        self.copy = copy
        self.batch_size = batch_size
        self.svd_solver = svd_solver
        self.tol = tol
        self.iterated_power = iterated_power
        self.n_oversamples = n_oversamples
        self.power_iteration_normalizer = power_iteration_normalizer
        self.random_state = random_state

    def _create_pca_options(self) -> PCAOptions:
        return PCAOptions(**{name: getattr(self, name) for name in _SOLVING_OPTIONS})

    def _differs_from(self, pca_options: PCAOptions) -> bool:
        # Comparing arrays of weights costs as much as converting them again.
        if self.feature_weights is not None:
            return True
        return any(getattr(self, name) != value for name, value in vars(pca_options).items())

    def _create_settings(self) -> Settings:
        values = {name: getattr(self, name) for name in SAVED_OPTIONS if name != "on_change"}
        values["preprocess"] = self.preprocess or ()
        return Settings(**values)

    def _get_pass_keywords(self) -> dict[str, Any]:
        """Omit the defaults, because any option disables the fast paths for small arrays."""
        values = ((name, getattr(self, name)) for name in _PASS_OPTIONS)
        return {name: value for name, value in values if value != DECLARATIONS[name].default}

    def _create_fit_options(self, X: Any, weights: Any, *, is_first_fit: bool = True) -> Options:
        names = ["columns", "exclude"] + ["variable", "csv_options"] * is_first_fit
        keywords = {name: getattr(self, name) for name in names}
        if self.columns is None and is_frame(X):
            keywords["columns"] = slice(None)  # Unlike `pca`, scikit-learn leaves no column out.
        return parse_options(self._get_pass_keywords() | keywords | {"weights": weights})

    @property
    def _has_column_selection(self) -> bool:
        return self.columns is not None or self.exclude is not None
