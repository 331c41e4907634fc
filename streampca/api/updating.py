"""The public function that adds new rows to a state file."""

import logging
from typing import Any, Unpack

from streampca.api.docstrings import document_options
from streampca.api.functions import to_public_state
from streampca.api.model import PCAModel
from streampca.incremental.update import update_state
from streampca.options import ChangePolicy, FitKeywords, PathLike, UpdateOptions, parse_options
from streampca.stats.accumulator import Accumulator
from streampca.stats.moments import Moments


@document_options
def update(
    state: PathLike,
    source: Any,
    n_components: int | float | str | None = None,
    *,
    standardize: bool | None = None,
    whiten: bool | None = None,
    center: bool | None = None,
    ddof: float | None = None,
    feature_weights: Any = None,
    window: int | None = None,
    half_life: float | None = None,
    on_change: ChangePolicy | None = None,
    verify: bool | None = None,
    **options: Unpack[FitKeywords],
) -> Moments | Accumulator | PCAModel:
    """Add the rows that a state file does not contain yet, and save it.

    The result equals a fresh fit of the sources, or the update is refused and the file is left
    unchanged. Rows that may still be being written are deferred to the next call, with a warning
    on the ``streampca`` logger.

    Parameters
    ----------
    state : str or path-like
        The state file. If it does not exist, a model is created there.
    source : str, path-like or list of these
        The stored data, shape (n, p). See `accumulate` for the formats.
    n_components, standardize, whiten, center, ddof, feature_weights : optional
        As for `pca`. None keeps the saved value.
    {WindowOptions}
    {UpdateOptions}
    **options
        As for `accumulate`, except ``part``. Saved settings apply to the new rows.

    Returns
    -------
    Moments, Accumulator or PCAModel
        The updated state. It keeps its type, unless a solving option makes it a model.

    Raises
    ------
    StreamPCAError
        If ``source`` is not at a path or URL, a source has changed in a way that ``on_change``
        does not allow, an option conflicts with the saved settings, or the state cannot be read or
        written; or as for `pca`.
    TypeError
        If an option is unknown.

    Examples
    --------
    >>> import numpy as np, pathlib, streampca as sp, tempfile
    >>> with tempfile.TemporaryDirectory() as name:
    ...     directory = pathlib.Path(name)
    ...     for day in 1, 2:
    ...         np.save(directory / f"day{day}.npy", day * np.eye(3))
    ...         print(sp.update(directory / "model.npz", directory, 2).count)
    3
    6
    """
    solving_options = {
        "n_components": n_components,
        "standardize": standardize,
        "whiten": whiten,
        "center": center,
        "ddof": ddof,
        "feature_weights": feature_weights,
    }
    changes = UpdateOptions(on_change=on_change, verify=verify)
    result = update_state(
        state, source, solving_options, window, half_life, parse_options(options), changes
    )
    for cause in result.replaced:
        logging.getLogger("streampca").info("Recomputed: %s.", cause)
    for note in result.deferred:
        logging.getLogger("streampca").warning("Deferred to the next run: %s", note)
    return to_public_state(result.value)
