"""A fit that accepts further rows."""

from typing import Any

from streampca.api.model import PCAModel
from streampca.decomposition.pca_options import PCAOptions
from streampca.decomposition.serialization import get_moments
from streampca.decomposition.solvers.scatter import solve_moments
from streampca.stats.accumulator import Accumulator
from streampca.stats.moments import Moments


class RunningFit:
    """The state of the rows so far. The model is solved on first access after each change."""

    def __init__(self, initial_state: Accumulator | PCAModel, pca_options: PCAOptions) -> None:
        self.pca_options = pca_options
        # The estimator's attributes that were accessed or assigned since the last rows were added.
        self.attribute_values: dict[str, Any] = {}
        self._model = initial_state if isinstance(initial_state, PCAModel) else None
        self._accumulator = initial_state if isinstance(initial_state, Accumulator) else None

    @property
    def accumulator(self) -> Accumulator:
        if self._accumulator is None:
            self._accumulator = Accumulator.from_moments(get_moments(self.model))
        return self._accumulator

    @property
    def state(self) -> Moments:
        return self.model.state if self._accumulator is None else self._accumulator.moments

    @property
    def model(self) -> PCAModel:
        model = self._model
        if model is not None and self._accumulator is None:
            return model
        if model is None or model.state is not self.state or model.pca_options != self.pca_options:
            model = self._model = PCAModel.from_decomposition(
                solve_moments(self.state, self.pca_options)
            )
        return model
