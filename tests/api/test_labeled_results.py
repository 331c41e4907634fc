"""Gridded fields: coordinates, packing, weights by latitude, and labeled results."""

import dask
import h5py
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import streampca as sp
from streampca.api.labeled import write_netcdf
from streampca.filesystem.location import Location
from tests.helpers import (
    REFERENCE_DATA_DIRECTORY,
    assert_moments_match,
    create_rows,
    requires_reference_data,
    snapshot_directory,
)

CLIMATE = REFERENCE_DATA_DIRECTORY / "climate"


def create_field(row_count=24):
    values = create_rows(row_count, 20, offset=280).reshape(row_count, 4, 5)
    values[:, 1, 2] = np.nan
    coords = {
        "time": pd.date_range("2000-01-01", periods=row_count, unit="ns"),
        "lat": ("lat", [-30.1, 0.1, 30.1, 60.1], {"units": "degrees_north"}),
        "lon": np.arange(5) * 10.0,
    }
    return xr.DataArray(values, coords, ("time", "lat", "lon"), "sst")


def get_unmasked_columns(data):
    table = np.asarray(data).reshape(len(data), -1)
    return table[:, ~np.isnan(table[0])]


def assert_variances_match(model, data, weights=1.0):
    expected = np.linalg.eigvalsh(np.cov(get_unmasked_columns(data * weights).T, ddof=0))[::-1]
    assert_allclose(model.variances, expected[: model.n_components], rtol=1e-11)


def write_field(data, directory, file_format, name="x", **options):
    if file_format.startswith("zarr"):
        path = directory / f"{name}.zarr"
        data.to_zarr(path, zarr_format=int(file_format[-1]), consolidated=False, **options)
    else:
        data.to_netcdf(path := directory / f"{name}.nc", engine=file_format, **options)
    return path


def load_netcdf(path):
    return xr.load_dataset(path, engine="h5netcdf")


FORMATS = ["scipy", "h5netcdf", "zarr2", "zarr3"]


@pytest.mark.parametrize("file_format", FORMATS)
def test_grid_survives_saving_and_export(tmp_path, file_format):
    data = create_field().to_dataset().assign(lat_edges=(("lat", "side"), np.ones((4, 2))), crs=0)
    data["lat"].attrs["bounds"] = "lat_edges"
    data = data.assign_coords(area=(("lat", "lon"), np.arange(20.0).reshape(4, 5)))
    path = write_field(data, tmp_path, file_format)
    sp.save(sp.pca(path, 3, feature_weights="coslat"), tmp_path / "model.npz")
    model = sp.load(tmp_path / "model.npz")
    assert_variances_match(model, data.sst, np.sqrt(np.cos(np.deg2rad(data.lat))))
    dataset = model.to_xarray()
    assert dataset.components.dims == ("component", "lat", "lon")
    assert dataset.lat.units == "degrees_north"
    assert_array_equal(dataset.area, data.area)
    assert_allclose(dataset["mean"], data.sst.mean("time"), rtol=1e-14)
    assert_array_equal(dataset.components.isnull().sum(["lat", "lon"]), 1)
    write_netcdf(model, Location.parse(tmp_path / "maps.nc"))
    xr.testing.assert_identical(load_netcdf(tmp_path / "maps.nc"), dataset)
    model.transform(path, tmp_path / "scores.nc")
    xr.testing.assert_allclose(load_netcdf(tmp_path / "scores.nc").scores, model.transform(data))


@pytest.mark.parametrize("file_format", [*FORMATS, "memory"])
def test_ambiguous_variable_error_lists_candidates(tmp_path, file_format):
    data = xr.Dataset(
        {
            "u": create_field(),
            "v": 2 * create_field(),
            "time_bnds": create_field()[:, 0, :2].drop_vars(["lat", "lon"]).rename(lon="side"),
        }
    )
    source = data if file_format == "memory" else write_field(data, tmp_path, file_format)
    with pytest.raises(sp.StreamPCAError, match=r"several arrays: u, v\. "):
        sp.accumulate(source)
    model = sp.pca(source, 2, variable="v")
    assert_variances_match(model, data.v)
    assert_allclose(model.transform(source), model.transform(data.v.values), atol=1e-10)


@pytest.mark.parametrize("file_format", FORMATS)
def test_packing_is_decoded_in_float64(tmp_path, file_format):
    scale, offset = np.float32(0.001), np.float32(280.1)
    packed = ((create_field() - 280) * 1000).round()
    stored = packed.fillna(-32000).astype("i2").to_dataset(name="sst")
    attrs = {"scale_factor": float(scale), "add_offset": float(offset), "missing_value": -32000}
    if not file_format.startswith("zarr"):
        attrs |= {"scale_factor": scale, "add_offset": offset}
    stored.sst.attrs = attrs
    expected = packed.values * float(scale) + float(offset)
    for source in write_field(stored, tmp_path, file_format), stored, stored.chunk(time=5):
        moments = sp.accumulate(source)
        assert_moments_match(moments.select(~moments.masked), get_unmasked_columns(expected))
        transposed = sp.accumulate(source, sample_dims=("lat", "lon"), missing="drop")
        assert_moments_match(transposed, get_unmasked_columns(expected).T)


def test_numpy_mask_marks_missing_values():
    masked = np.ma.masked_invalid(create_field().values)
    masked.data[masked.mask] = 1e20
    assert_variances_match(sp.pca(masked, 2), create_field())
    assert_moments_match(
        sp.accumulate(masked, sample_dims=(1, 2), missing="drop"),
        get_unmasked_columns(create_field()).T,
    )


def test_files_are_concatenated_along_time(tmp_path):
    data, directory = create_field(), tmp_path / "years"
    directory.mkdir()
    parts = data[:8], data[8:16, ::-1], data[16:].transpose("lon", "time", "lat")
    parts[1]["lat"] = parts[1].lat.astype("f4")
    for index, part in enumerate(parts):
        write_field(part, directory, FORMATS[index % 2], f"sst{9 + index}")
    model = sp.pca(directory, 3, sample_dims="time")
    assert_allclose(model.components, sp.pca(data, 3).components, atol=1e-10)
    model.transform(directory, tmp_path / "scores.nc")
    xr.testing.assert_allclose(load_netcdf(tmp_path / "scores.nc").scores, model.transform(data))
    model.transform(directory, tmp_path / "scores.nc", rows=slice(5, 20, 2))
    xr.testing.assert_allclose(
        load_netcdf(tmp_path / "scores.nc").scores, model.transform(data)[5:20:2]
    )
    other = write_field(data.assign_coords(lon=data.lon + 0.5), directory, "scipy", "sst12")
    with pytest.raises(sp.StreamPCAError, match="sst12.nc/sst has different .* 0.5 instead of 0.0"):
        sp.accumulate(directory, sample_dims="time")
    write_field(data.rename("rain"), directory, "scipy", other.stem)
    with pytest.raises(
        sp.StreamPCAError, match="sst12.nc/rain .*sst9.nc/sst .*different variables"
    ):
        sp.accumulate(directory, sample_dims="time")


def test_gram_solver_aligns_files(tmp_path):
    data = create_field(12)
    write_field(data[:5], tmp_path, "scipy", "1")
    write_field(
        data[5:, ::-1], tmp_path, "h5netcdf", "2", encoding={"sst": {"chunksizes": (2, 3, 2)}}
    )
    model = sp.pca(tmp_path, 3, feature_weights="coslat", solver="gram")
    assert_variances_match(model, data, np.sqrt(np.cos(np.deg2rad(data.lat))))


def test_update_aligns_a_new_file(tmp_path):
    data = create_field()
    sp.update(tmp_path / "model.npz", write_field(data[:12], tmp_path, "scipy", "a"), 2)
    model = sp.update(
        tmp_path / "model.npz", write_field(data[12:, ::-1], tmp_path, "h5netcdf", "b")
    )
    assert_variances_match(model, data)


@pytest.mark.parametrize("is_lazy", [False, True])
def test_scores_are_labeled_and_aligned(is_lazy):
    data = create_field().assign_coords(year=("time", np.arange(24) // 12), depth=5.0)
    model = sp.pca(data, 2, columns=[11, 3, 4, 19])
    expected = model.transform(data.values)
    for source in data, data.transpose("lon", "time", "lat"), data.roll(lon=2, roll_coords=True):
        with dask.config.set(scheduler=lambda *_, **__: pytest.fail("the Dask graph was computed")):
            scores = model.transform(source.chunk(time=7, lon=2) if is_lazy else source)
        assert (scores.chunks is not None) == is_lazy
        assert scores.dims == ("time", "component")
        xr.testing.assert_identical(scores.year, data.year)
        assert_allclose(scores, expected, atol=1e-11)
    data = data.chunk() if is_lazy else data
    assert_allclose(model.transform(data[3]), expected[3], atol=1e-11)
    assert_array_equal(model.transform(data, rows=slice(2, 5)).time, data.time[2:5])
    assert_array_equal(model.transform([data[:9], data[9:]]).time, data.time)
    members = model.transform(data.expand_dims(member=["a", "b"]))
    assert_allclose(members.sel(member="b"), expected, atol=1e-11)
    with pytest.raises(sp.StreamPCAError, match="different coordinates"):
        model.transform(data.assign_coords(lat=data.lat + 1))
    assert_array_equal(np.flatnonzero(model.to_xarray().components[0].notnull()), [3, 4, 11, 19])


def test_spatial_sample_dims_give_gridded_scores(tmp_path):
    data = create_field().rename(time="band")
    path = write_field(data, tmp_path, "h5netcdf")
    model = sp.pca(path, 2, sample_dims=["lat", "lon"], missing="drop")
    assert_array_equal(
        sp.pca(data, 1, sample_dims=(1, 2), missing="drop").to_xarray().band, data.band
    )
    model.transform(path, tmp_path / "scores.nc", memory="20MB")
    scores = load_netcdf(tmp_path / "scores.nc").scores
    assert scores.dims == ("lat", "lon", "component")
    assert_array_equal(scores.isnull().any("component"), data[0].isnull())
    assert_allclose(scores.values.reshape(20, 2), model.transform(data.values.reshape(24, 20).T))
    model.transform(path, tmp_path / "scores.nc", rows=slice(4, 7))
    assert_array_equal(load_netcdf(tmp_path / "scores.nc").lon, [40, 0, 10])


def test_netcdf_scores_are_written_atomically(tmp_path):
    data = create_field()
    model, path = sp.pca(data, 2), write_field(data, tmp_path, "h5netcdf")
    model.transform(iter([data.values[:5], data.values[5:]]), tmp_path / "scores.nc")
    assert_allclose(load_netcdf(tmp_path / "scores.nc").scores, model.transform(data), atol=1e-11)
    before = snapshot_directory(tmp_path)
    data[20, 0, 0] = np.inf
    with pytest.raises(sp.StreamPCAError, match="infinity at row 20"):
        model.transform(data, tmp_path / "scores.nc")
    with xr.open_dataset(path, engine="h5netcdf", chunks={}) as opened:
        for source in path, opened, iter([path]), h5py.File(path)["sst"]:
            with pytest.raises(sp.StreamPCAError, match="also an input"):
                model.transform(source, path)
    assert snapshot_directory(tmp_path) == before


def test_coslat_weights_on_curvilinear_grid(tmp_path):
    latitudes = xr.DataArray(np.linspace(-80, 80, 20).reshape(5, 4), dims=("x", "y"))
    data = xr.DataArray(create_field().values, dims=("time", "y", "x"), name="t")
    data = data.assign_coords(phi=latitudes.assign_attrs(standard_name="latitude"))
    for source in data, write_field(data, tmp_path, "scipy"):
        model = sp.pca(source, 2, feature_weights="coslat")
        assert_variances_match(model, data, np.sqrt(np.cos(np.deg2rad(latitudes))))
    with pytest.raises(sp.StreamPCAError, match="its phi has"):
        model.transform(data[:, ::-1])
    with pytest.raises(sp.StreamPCAError, match="needs a latitude"):
        sp.pca(data.drop_vars("phi"), feature_weights="coslat")
    with pytest.raises(sp.StreamPCAError, match="from -90 to 90"):
        sp.pca(create_field().assign_coords(lat=[0, 50, 100, 150]), feature_weights="coslat")


@pytest.mark.parametrize("file_format", ["scipy", "h5netcdf", "zarr2"])
def test_string_coordinate_gives_feature_names(tmp_path, file_format):
    coords = {"station": ["Oslo", "Rome", "Lima"], "lat": ("station", [60.0, 42, -12])}
    data = xr.DataArray(create_rows(30, 3), coords, ("time", "station"), "t")
    model = sp.pca(write_field(data, tmp_path, file_format), 2, columns=["Lima", "Oslo"])
    assert_moments_match(model, data.values[:, [2, 0]])
    assert_array_equal(model.to_xarray().lat, [-12, 60])
    for source in data[:, ::-1], data[:, ::2], data[:, ::2].chunk():
        assert_allclose(model.transform(source), model.transform(data.values), atol=1e-11)


def test_to_xarray_without_grid():
    table = create_rows(30, 4)
    assert_array_equal(sp.pca(table, columns=[3, 1]).to_xarray().feature, [3, 1])
    model = sp.pca(pd.DataFrame(table, columns=list("abcd")), 2, standardize=True)
    dataset = model.to_xarray()
    assert_array_equal(dataset.components.sel(feature="c"), model.components[:, 2])
    assert_array_equal(dataset.scale, model.scale)
    assert_array_equal(dataset.variance_ratio, model.variance_ratio)
    assert sp.pca(table.reshape(30, 2, 2), 1).to_xarray().components.shape == (1, 2, 2)


@requires_reference_data
@pytest.mark.parametrize("weighting", ["equal", "latitude", "area"])
def test_results_match_eofs_reference(tmp_path, weighting):
    def load_reference(name):
        return np.load(CLIMATE / "eofs_reference" / f"{name}.npy")

    coords = {name: load_reference(name) for name in ("time", "latitude", "longitude")}
    data = xr.DataArray(load_reference("sst"), coords, list(coords), "sst")
    weights = load_reference("weights.area") if weighting == "area" else None
    options = {"feature_weights": "coslat" if weighting == "latitude" else weights, "ddof": 1}
    model = sp.pca(write_field(data, tmp_path, "scipy"), 14, **options)
    dataset, eofs = model.to_xarray(), load_reference(f"eofs.{weighting}")
    signs = np.sign(np.nansum(dataset.components.values * eofs, axis=(1, 2)))
    assert_allclose(dataset.variances, load_reference(f"eigenvalues.{weighting}"), rtol=1e-12)
    assert_allclose(
        100 * dataset.variance_ratio, load_reference(f"variance.{weighting}"), rtol=1e-12
    )
    assert_allclose(dataset.components * signs[:, None, None], eofs, atol=1e-11)
    assert_allclose(model.transform(data) * signs, load_reference(f"pcs.{weighting}"), atol=1e-11)


@requires_reference_data
def test_published_climate_files():
    for name, variable in ("sst_ndjfm_anom", "sst"), ("hgt_djf", "z"):
        data = xr.load_dataset(CLIMATE / f"{name}.nc", engine="scipy", decode_times=False)[variable]
        model = sp.pca(CLIMATE / f"{name}.nc", 3, feature_weights="coslat")
        assert model.masked.sum() == (90 if variable == "sst" else 0)
        assert_variances_match(model, data, np.sqrt(np.cos(np.deg2rad(data.latitude.astype("f8")))))
    with pytest.raises(sp.StreamPCAError, match="several arrays: u, v, z"):
        sp.accumulate(CLIMATE / "eraint_uvz.nc")
    for variable, mean in ("z", 61179.390464444776), ("v", 0.029896937927582183):
        dims = ("month", "latitude", "longitude")
        moments = sp.accumulate(CLIMATE / "eraint_uvz.nc", variable=variable, sample_dims=dims)
        assert moments.mean.mean() == pytest.approx(mean, rel=1e-12)
    basins = xr.load_dataset(CLIMATE / "basin_mask.nc", engine="h5netcdf").basin.values
    moments = sp.accumulate(CLIMATE / "basin_mask.nc", sample_dims=("Y", "X"), missing="drop")
    assert moments.count == np.isfinite(basins).all(axis=0).sum()
