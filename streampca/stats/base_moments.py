"""The fields of `Moments`, and the per-column values that follow directly from them."""

from dataclasses import dataclass, field, replace

import numpy as np

from streampca.array_types import BoolArray, FloatArray
from streampca.errors import StreamPCAError
from streampca.linalg.blas import symmetrize_lower
from streampca.options import SolvingOptions, validate_number
from streampca.schema.features import Features
from streampca.schema.manifest import SourceManifest
from streampca.stats.rounding import Roundoff
from streampca.stats.scatter.state import ScatterState
from streampca.stats.scatter.window import WindowRows
from streampca.stats.segments import Segment
from streampca.stats.settings import Settings
from streampca.stats.underflow import MIN_VARIANCE, find_underflowed_columns


def get_read_only_view(array: FloatArray) -> FloatArray:
    view = array.view()
    view.flags.writeable = False
    return view


@dataclass(frozen=True, eq=False, repr=False)
class BaseMoments:
    """What is needed to describe a state. Its subclasses add matrices and merging."""

    scatter_state: ScatterState = field(default_factory=lambda: ScatterState.create_zero(0))
    features: Features = field(default_factory=lambda: Features.from_count(0))
    settings: Settings = field(default_factory=Settings)
    manifest: SourceManifest = field(default_factory=SourceManifest)
    # Rows excluded by missing="drop" or absent="skip".
    dropped: int = 0
    # The rows in a window, which are needed to continue it.
    window_rows: tuple[WindowRows, ...] = ()
    # The parts whose merge is ``scatter_state``. Empty if it has only one part.
    segments: tuple[Segment, ...] = ()
    # Identifies the last result of `Accumulator.all_reduce` in this state, which other ranks have.
    shared_digest: str | None = None
    # That of the least precise dtype that each column was read from.
    unit_roundoff: Roundoff = 0.0
    # The solving options that were given with ``fit --part``, to apply once the parts are merged.
    pca_options: SolvingOptions | None = None

    @property
    def count(self) -> int:
        """The number of rows, including those of weight zero."""
        return self.scatter_state.count

    @property
    def weight(self) -> float:
        """The total weight; without weights, the count."""
        return self.scatter_state.weight

    @property
    def n_features(self) -> int:
        """The number of columns, including masked ones."""
        return self.features.count

    @property
    def feature_names(self) -> list[str] | None:
        """The columns' names, or None if the data had none."""
        return None if self.features.names is None else list(self.features.names)

    @property
    def masked(self) -> BoolArray:
        """Which columns are excluded for missing values, shape (p,). Their statistics are NaN."""
        return self.scatter_state.masked.copy()

    @property
    def mean(self) -> FloatArray:
        """The mean row, shape (p,), read-only. NaN while the total weight is zero."""
        return get_read_only_view(
            np.where(self.masked | (self.weight == 0), np.nan, self.scatter_state.origin)
        )

    @property
    def scatter(self) -> FloatArray:
        """S₁ = Σw(x − x̄)(x − x̄)ᵀ, shape (p, p), read-only."""
        self.check_underflow()
        lower = self.scatter_state.scatter_lower
        return get_read_only_view(
            self._set_masked_to_nan(symmetrize_lower(lower.copy() if self.masked.any() else lower))
        )

    def _set_masked_to_nan(self, values: FloatArray) -> FloatArray:
        if (masked := self.masked).any():
            values[masked] = values[..., masked] = np.nan
        return values

    def find_underflowed_columns(self) -> BoolArray:
        """Return which columns have values whose squares underflowed, shape (p,)."""
        state, is_weighted = self.scatter_state, self.weight != self.count
        return find_underflowed_columns(
            state.diagonal,
            state.origin,
            self.weight,
            is_weighted=is_weighted,
            is_decayed=self.settings.half_life is not None,
        )

    def check_underflow(self) -> None:
        """Raise `StreamPCAError` if the squares of a column's values have underflowed."""
        if self.weight and (is_underflowed := self.find_underflowed_columns()).any():
            is_weighted = self.weight != self.count
            raise StreamPCAError(
                f"The values of column {self.features.get_label(int(is_underflowed.argmax()))} are "
                f"so small that their squares underflow float64 (variance below {MIN_VARIANCE:g}). "
                f"Rescale the column{' or the weights' * is_weighted}, or exclude it."
            )

    def compute_rounding_variances(self, ddof: float = 0) -> FloatArray:
        """Return u²·E[x²] of each column: a bound on the variance of its dtype's rounding."""
        state, divisor = self.scatter_state, self.get_divisor(ddof)
        mean_squares = state.diagonal / self.weight + state.origin**2
        return self.unit_roundoff**2 * mean_squares * (self.weight / divisor)

    def get_divisor(self, ddof: float = 0) -> float:
        """Return the total weight minus ``ddof``. Raise `StreamPCAError` unless it is positive."""
        validate_number("ddof", ddof)
        if self.count == 0:
            raise StreamPCAError("This state has no rows (count=0). Accumulate rows first.")
        if self.weight == 0:
            raise StreamPCAError(
                f"The total weight is zero (count={self.count}), so the statistics are undefined. "
                "Pass at least one positive value in weights."
            )
        # Weights that were scaled to sum to 1 may do so only to within rounding.
        if self.weight * (1 - 1e-12) <= ddof:
            raise StreamPCAError(
                f"ddof={ddof:g} requires a total weight above {ddof:g}, but this state has "
                f"{self.count:,} sample{'s' * (self.count > 1)} of total weight {self.weight:g}."
                + " A weight counts as repeats of its row: scale up weights, or pass ddof=0."
                * (self.weight != self.count)
            )
        return self.weight - ddof

    def variance(self, ddof: float = 0) -> FloatArray:
        """Compute the variance of each column.

        Parameters
        ----------
        ddof : float, default 0
            The divisor is the total weight minus ``ddof``.

        Returns
        -------
        ndarray, shape (p,)
            NaN for a masked column.

        Raises
        ------
        StreamPCAError
            If ``ddof`` is negative, or is not less than the total weight.

        Examples
        --------
        >>> import streampca as sp
        >>> sp.accumulate([[0, 0], [2, 6]]).variance(ddof=1)
        array([ 2., 18.])
        """
        self.check_underflow()
        return self._set_masked_to_nan(self.scatter_state.diagonal / self.get_divisor(ddof))


def merge_pca_options(left: BaseMoments, right: BaseMoments) -> SolvingOptions | None:
    """Return the solving options of the sum of two parts, or raise if they differ."""
    if left.pca_options and right.pca_options:
        for name, value in vars(left.pca_options).items():
            if value != getattr(right.pca_options, name):
                raise StreamPCAError(
                    f"The parts were fitted with different values of {name}. Fit them with the "
                    "same options, or pass that option to 'streampca merge'."
                )
    return left.pca_options or right.pca_options


def list_segments(moments: BaseMoments) -> list[Segment]:
    """Return the parts of a state that can be recomputed separately, oldest first."""
    if moments.segments:
        missing = moments.settings.missing
        return [replace(s, state=s.state.with_missing_policy(missing)) for s in moments.segments]
    rows = {
        entry.location: entry.processed_rows for entry in moments.manifest if entry.processed_rows
    }
    row_count = moments.count + moments.dropped
    return [Segment(moments.scatter_state, rows, row_count)] if row_count else []
