"""Exact, out-of-core mean, covariance and PCA over Zarr and Dask arrays."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from streampca.version import VERSION as __version__

if TYPE_CHECKING:
    from streampca.api.activations import track_activations
    from streampca.api.distances import frechet_distance
    from streampca.api.functions import accumulate, load, pca, save
    from streampca.api.merging import merge
    from streampca.api.model import PCAModel
    from streampca.api.updating import update
    from streampca.errors import StreamPCAError
    from streampca.estimator import StreamingPCA
    from streampca.report.exporting import export
    from streampca.report.page import write_report
    from streampca.report.plots import plot_correlation, plot_loadings, plot_scores, plot_scree
    from streampca.stats.accumulator import Accumulator
    from streampca.stats.moments import Moments

__all__ = [
    "Accumulator",
    "Moments",
    "PCAModel",
    "StreamPCAError",
    "StreamingPCA",
    "__version__",
    "accumulate",
    "export",
    "frechet_distance",
    "load",
    "merge",
    "pca",
    "plot_correlation",
    "plot_loadings",
    "plot_scores",
    "plot_scree",
    "save",
    "track_activations",
    "update",
    "write_report",
]

# The module that defines each public name. The default is api.functions.
_MODULES = {
    "Accumulator": "stats.accumulator",
    "Moments": "stats.moments",
    "PCAModel": "api.model",
    "StreamPCAError": "errors",
    "StreamingPCA": "estimator",
    "export": "report.exporting",
    "frechet_distance": "api.distances",
    "track_activations": "api.activations",
    "merge": "api.merging",
    "update": "api.updating",
    "write_report": "report.page",
    **{name: "report.plots" for name in __all__ if name.startswith("plot_")},
}


def __getattr__(name: str) -> Any:
    """Import a public name on first use, so that the command line starts without NumPy."""
    if name not in __all__:
        raise AttributeError(f"module 'streampca' has no attribute {name!r}")
    value = globals()[name] = getattr(
        import_module(f"streampca.{_MODULES.get(name, 'api.functions')}"), name
    )
    return value


def __dir__() -> list[str]:
    return __all__
