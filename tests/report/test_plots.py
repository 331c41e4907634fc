import numpy as np
import pytest
import xarray as xr
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal

import streampca as sp
from tests.helpers import create_rows, measure_peak_bytes, run_cli
from tests.report.special_names import MODEL


def create_axes():
    return Figure().subplots()


def test_scree_and_loading_bars_match_model():
    ax = sp.plot_scree(MODEL, ax=create_axes())
    assert_allclose([bar.get_height() for bar in ax.patches], 100 * MODEL.variance_ratio)
    assert_allclose(ax.lines[0].get_ydata(), 100 * MODEL.variance_ratio.cumsum())
    ax = sp.plot_loadings(MODEL, 1, ax=create_axes())
    assert_allclose([bar.get_width() for bar in ax.patches], MODEL.components[1, :4])
    assert not any(label.get_parse_math() for label in ax.get_yticklabels())
    with pytest.raises(sp.StreamPCAError, match="no component 3"):
        sp.plot_loadings(MODEL, 3)


def test_grid_loadings_are_drawn_as_images():
    x = create_rows(50, 24)
    model = sp.pca(x.reshape(50, 4, 6), 2, exclude=[0])
    image = sp.plot_loadings(model, ax=create_axes()).images[0].get_array()
    assert_array_equal(image.filled(np.nan), np.r_[np.nan, model.components[0]].reshape(4, 6))
    model = sp.pca(x.reshape(50, 3, 4, 2), 2)
    image = sp.plot_loadings(model, ax=create_axes()).images[0].get_array()
    assert_array_equal(image[:, 5:], model.components[0].reshape(3, 4, 2)[..., 1])


def test_labeled_field_supports_plot_monitor_compare_and_export():
    coords = {"time": range(50), "level": [1], "lon": range(6), "lat": [60, 50, 30, 20]}
    field = xr.DataArray(create_rows(50, 24).reshape(50, 1, 6, 4), coords)
    model, transposed = sp.pca(field, 2), field.transpose("time", "lat", "level", "lon")
    ax = sp.plot_loadings(model, ax=create_axes())
    assert_array_equal(ax.collections[0].get_array(), model.components[0].reshape(6, 4).T)
    assert (ax.get_ylabel(), ax.get_ylim()) == ("lat", (15, 65))
    expected = model.monitor(field.values)[:, 1]
    assert_allclose(model.monitor(transposed).sel(statistic="t2"), expected, rtol=1e-12)
    assert not model.odd_rows(transposed).n_odd
    assert model.compare(sp.pca(transposed, 2)).angles.max() < 1e-12
    sp.save(model, "field.npz"), run_cli("export field.npz -o field.nc")
    xr.testing.assert_identical(xr.load_dataset("field.nc", engine="h5netcdf"), model.to_xarray())


def test_score_histogram_counts_every_row_in_bounded_memory():
    x = create_rows(400_000, 4)
    model, ax = sp.pca(x, 3), create_axes()
    x[5] += 1e3
    np.save("x.npy", x)
    sp.plot_scores(
        model, "x.npy", ax=create_axes(), workers=2
    )  # Excludes imports from the measured peak.
    options = {"bins": 20, "ax": ax, "memory": "8MB"}
    assert measure_peak_bytes(lambda: sp.plot_scores(model, "x.npy", (0, 2), **options)) < 8e6
    scores, extent = model.transform(x), np.reshape(ax.images[0].get_extent(), (2, 2))
    expected = np.histogram2d(scores[:, 0], scores[:, 2], 20, extent)[0]
    assert_array_equal(ax.images[0].get_array().filled(0), expected.T)
    assert ax.get_title() == f"400,000 rows, {400_000 - int(expected.sum())} out of range"
