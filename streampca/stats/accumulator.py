"""The mutable counterpart of `Moments`, for rows that arrive in batches."""

import threading
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from streampca.backends.gpu.backend import DeviceBackend
from streampca.backends.selection import get_device_backend
from streampca.batches.devices import copy_to_device, is_asynchronous
from streampca.batches.frames import is_frame
from streampca.batches.sparse import is_sparse
from streampca.errors import InvalidValueError, StreamPCAError
from streampca.options import MissingPolicy, Precision
from streampca.schema.features import Features
from streampca.schema.manifest import SourceManifest
from streampca.stats.all_reduce import RankState, compute_digest, merge_rank_states
from streampca.stats.batch_parsing import ParsedBatch, parse_batch, parse_weights
from streampca.stats.moments import Moments
from streampca.stats.moments_reducer import MomentsReducer
from streampca.stats.preprocessing import PreprocessingPipeline, parse_steps
from streampca.stats.rounding import get_array_roundoff, merge_roundoffs
from streampca.stats.scatter.device_reducer import DeviceReducer
from streampca.stats.settings import Settings


class Accumulator:
    """Running moments of rows that arrive a batch at a time, from any number of threads.

    Parameters
    ----------
    window : int, optional
        Use only the last ``window`` rows, which are kept in memory.
    half_life : float, optional
        Halve each row's weight whenever this many later rows have arrived.
    precision : {"double", "single"}, default "double"
        ``"single"`` computes the block products in float32.
    missing : {"error", "drop", "drop_columns", "mean"}, default "error"
        Reject a NaN, drop its row, mask its column, or impute the column's mean.
    mask : bool, default False
        Mask the columns that are NaN in every row, as `accumulate` does.
    preprocess : str or sequence of str, optional
        Steps that are applied to each row, as for `accumulate`.
    sample_dims : int, str or sequence of these, optional
        The dimensions of a batch that index rows, such as ``(0, 1)`` for (batch, token, feature).
        With this option, a row of weight 0 is padding: it is neither checked nor counted.

    Attributes
    ----------
    moments : Moments
        An immutable snapshot of the rows so far.
    count : int
        The number of rows in ``moments``.

    Raises
    ------
    StreamPCAError
        If an option is invalid, or if both ``window`` and ``half_life`` are given.

    Examples
    --------
    >>> import streampca as sp
    >>> accumulator = sp.Accumulator(window=2)
    >>> for row in [1e12, 0.0], [20.0, 20.0], [30.0, 30.0]:
    ...     _ = accumulator.update(row)
    >>> accumulator.moments.variance(ddof=1)
    array([50., 50.])
    """

    def __init__(
        self,
        *,
        window: int | None = None,
        half_life: float | None = None,
        precision: Precision = "double",
        missing: MissingPolicy = "error",
        mask: bool = False,
        preprocess: str | Sequence[str] = (),
        sample_dims: int | str | Sequence[int | str] | None = None,
    ) -> None:
        settings = Settings(
            precision,
            missing=missing,
            window=window,
            half_life=half_life,
            mask=mask,
            preprocess=parse_steps(preprocess),
            sample_dims=sample_dims,  # type: ignore[arg-type]
        )
        self.__setstate__(Moments(settings=settings))

    @staticmethod
    def from_moments(moments: Moments) -> Accumulator:
        """Create an accumulator that continues from ``moments``, with the same settings.

        Parameters
        ----------
        moments : Moments
            The initial state, which is not modified.

        Returns
        -------
        Accumulator

        Examples
        --------
        >>> import streampca as sp
        >>> moments = sp.accumulate([[1, 2], [3, 6]])
        >>> sp.Accumulator.from_moments(moments).update([5, 10]).count
        3
        """
        accumulator = Accumulator()
        accumulator.__setstate__(moments)
        return accumulator

    def __getstate__(self) -> Moments:
        return self.moments

    def __setstate__(self, moments: Moments) -> None:
        self._lock = threading.Lock()
        self._features, self._settings = moments.features, moments.settings
        self._snapshot: Moments | None = moments
        self._batch_count = 0
        self._device_reducers: dict[DeviceBackend, DeviceReducer] = {}
        self._deferred_error: StreamPCAError | None = None
        # The result of the last `all_reduce`, which the reducers then exclude.
        self._shared: Moments | None = None
        digest = compute_digest(moments)
        if digest and digest == moments.shared_digest:
            self._shared, moments, digest = moments, Moments(), None
        self._start_local_rows(moments, digest)

    def _start_local_rows(self, moments: Moments, digest: str | None) -> None:
        self._manifest: SourceManifest = moments.manifest
        self._dropped, self._roundoff = moments.dropped, moments.unit_roundoff
        self._reducer = MomentsReducer.from_moments(moments) if moments.n_features else None
        self._initial_digest, self._initial_shared_digest = digest, moments.shared_digest

    def update(self, batch: Any, weights: Any = None) -> Self:
        """Add a batch of rows. A batch that is rejected changes nothing.

        For a batch on a GPU, this does not wait for the device. A row with an invalid value is
        left out, and under ``missing="error"`` the next read of a result raises.

        Parameters
        ----------
        batch : array-like, sparse matrix, tensor or data frame, shape (n, p) or (p,)
            Rows, or one row. Further dimensions are flattened into features, and the columns of
            a data frame are matched by name. No reference to ``batch`` is kept.
        weights : array-like or tensor, shape (n,) or that of the sample dimensions, optional
            Non-negative frequency weights: a weight of 2 is equivalent to repeating the row.

        Returns
        -------
        Accumulator
            This accumulator.

        Raises
        ------
        StreamPCAError
            If the features differ from those of earlier batches, a weight is invalid, or a value
            is not a finite real number and ``missing`` does not allow it.

        Examples
        --------
        >>> import streampca as sp
        >>> sp.Accumulator().update([[0, 0], [4, 8]], weights=[3, 1]).moments.mean
        array([1., 2.])
        """
        with self._lock:
            self._batch_count += 1
            if self._settings.sample_dims in ((1,), (-1,)) and (
                is_frame(batch) or is_sparse(batch)
            ):
                raise StreamPCAError(
                    f"{self._settings.format_option('sample_dims')} does not apply to a data frame "
                    "or a sparse matrix, whose samples are its rows. Transpose the batch instead."
                )
            parsed = parse_batch(batch, self._features, self._settings)
            reducer = self._reducer or MomentsReducer(parsed.features.count, self._settings)
            stays_on_device = is_asynchronous(parsed.rows) and reducer.accepts_states
            if weights is not None:
                weights = parse_weights(weights, parsed, stays_on_device)
            if parsed.rows.shape[0]:
                self._snapshot = None
                if stays_on_device:
                    self._add_on_device(parsed, weights)
                else:
                    self._add_and_check(reducer, parsed, weights)
                self._reducer, self._features = reducer, parsed.features
                self._manifest = self._manifest.with_memory_rows()
                if (roundoff := parsed.unit_roundoff) is None:
                    roundoff = get_array_roundoff(parsed.rows)
                if roundoff is not self._roundoff:
                    self._roundoff = merge_roundoffs(self._roundoff, roundoff)
        return self

    def _add_on_device(self, batch: ParsedBatch, weights: Any) -> None:
        rows, settings = batch.rows, self._settings
        backend = get_device_backend(rows)
        if (reducer := self._device_reducers.get(backend)) is None:
            if settings.is_order_dependent:
                self._collect_device_states()
            reducer = DeviceReducer(backend, batch.features.count, settings)
            self._device_reducers[backend] = reducer
        if settings.preprocess:
            rows = PreprocessingPipeline(settings.preprocess, batch.select, is_checked=False)(rows)
        reducer.add(rows, weights, self._batch_count - 1)

    def _add_and_check(self, reducer: MomentsReducer, batch: ParsedBatch, weights: Any) -> None:
        rows, features, select = batch.rows, batch.features, batch.select
        settings, kept = self._settings, None
        if settings.is_order_dependent:
            self._collect_device_states()
        if settings.sample_dims and weights is not None and not weights.all():
            kept = np.flatnonzero(weights)
            rows, weights = rows[copy_to_device(kept, rows)], weights[kept]
            weights = None if (weights == 1).all() else weights
        try:
            if settings.preprocess:
                rows = PreprocessingPipeline(settings.preprocess, select)(rows)
            reducer.add(rows, weights)
        except InvalidValueError as error:
            if error.label is not None:
                raise features.describe_invalid_value(error) from None
            row = error.row if kept is None else int(kept[error.row])
            names = features.names if select is None else None
            raise error.to_error("The batch", row, error.column, names) from None

    def _collect_device_states(self) -> None:
        """Wait for each device, and merge its state. The matrix stays where it is."""
        for backend, reducer in list(self._device_reducers.items()):
            if self._reducer and (result := reducer.finish()):
                self._reducer.add_state(result.state, result.dropped)
                self._deferred_error = self._deferred_error or result.error
            del self._device_reducers[backend]

    def _get_local_moments(self) -> Moments:
        self._collect_device_states()
        if self._reducer is None:
            return Moments(settings=self._settings, manifest=self._manifest, dropped=self._dropped)
        return self._reducer.to_moments(
            Moments(
                features=self._features,
                settings=self._settings,
                manifest=self._manifest,
                dropped=self._dropped,
                shared_digest=self._initial_shared_digest,
                unit_roundoff=self._roundoff,
            )
        )

    def _get_snapshot(self) -> Moments:
        if self._snapshot is None:
            local = self._get_local_moments()
            self._snapshot = local if self._shared is None else self._shared + local
        return self._snapshot

    @property
    def moments(self) -> Moments:
        """An immutable snapshot, which later updates do not change.

        Raises `StreamPCAError` once if a batch on a GPU had an invalid value since the last read.
        """
        with self._lock:
            snapshot = self._get_snapshot()
            error, self._deferred_error = self._deferred_error, None
        if error is not None:
            raise error
        return snapshot

    def all_reduce(self, group: Any = None) -> Self:
        """Merge with the accumulators of the other ranks of a ``torch.distributed`` group.

        Every rank must call this, and then holds the same moments of all their rows. It may be
        called again after more updates: each row is still counted once.

        Parameters
        ----------
        group : torch.distributed.ProcessGroup, optional
            The default is the group of all processes.

        Returns
        -------
        Accumulator
            This accumulator.

        Raises
        ------
        StreamPCAError
            On every rank, with no accumulator's rows changed, if the states cannot be merged as
            ``+`` merges them, or if a rank has a deferred error.

        Examples
        --------
        >>> accumulator.all_reduce().moments.covariance()  # doctest: +SKIP
        """
        with self._lock:
            self._settings.merge(self._settings)  # Refuses a window or a half-life.
            local = self._get_local_moments()
            error, self._deferred_error = self._deferred_error, None
            own = RankState(local, self._shared, self._initial_digest, str(error or ""))
            if (total := merge_rank_states(own, group)).n_features:
                self._shared = self._snapshot = total
                self._features = total.features
                self._start_local_rows(Moments(), None)
        return self

    @property
    def features(self) -> Features:
        """The columns' names and positions, which the first batch determines."""
        return self._features

    @property
    def count(self) -> int:
        """The number of accumulated rows; with ``window``, of those in the window."""
        return self.moments.count

    def __repr__(self) -> str:
        options = {"window": self._settings.window, "half_life": self._settings.half_life}
        formatted = "".join(f", {name}={value}" for name, value in options.items() if value)
        with self._lock:
            count = self._get_snapshot().count
        return f"Accumulator(count={count}, n_features={self._features.count}{formatted})"
