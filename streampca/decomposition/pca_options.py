"""The options that determine how moments are solved into a model."""

from dataclasses import dataclass

from streampca.decomposition.feature_weights import FeatureWeights
from streampca.errors import StreamPCAError
from streampca.linalg.eigen import estimate_eigensolver_bytes
from streampca.options import SolvingOptions, validate_fields


@dataclass(frozen=True)
class PCAOptions(SolvingOptions):
    """Validated `SolvingOptions`. An array in ``feature_weights`` becomes `FeatureWeights`."""

    def __post_init__(self) -> None:
        if isinstance(weights := self.feature_weights, str) and weights != "coslat":
            raise StreamPCAError(f'feature_weights must be an array or "coslat", not {weights!r}.')
        if not isinstance(weights, str | FeatureWeights | None):
            object.__setattr__(self, "feature_weights", FeatureWeights.from_array(weights))
        validate_fields(self, list(vars(self)))

    @property
    def count(self) -> int | None:
        """The number of components, if it is known before solving."""
        return self.n_components if isinstance(self.n_components, int) else None

    def estimate_solver_bytes(self, feature_count: int) -> int:
        """Check ``n_components``, and return the number of bytes that the eigensolver needs."""
        self.check_feature_count(feature_count)
        return estimate_eigensolver_bytes(feature_count, self.count)

    def check_feature_count(self, feature_count: int) -> None:
        if self.count and self.count > feature_count:
            raise StreamPCAError(
                f"n_components={self.count} is more than the data's {feature_count} feature(s). "
                f"Request at most {feature_count}."
            )
