"""Variables, units, calendars, time steps and longitudes, among sources and against a state."""

import json
from dataclasses import replace

import netCDF4
import numpy as np
import pytest
import xarray as xr

import streampca as sp
from streampca.schema.manifest import RowVersion
from streampca.schema.quantity import Quantity
from streampca.schema.times import UNKNOWN_TIME, TimeSteps
from tests.helpers import assert_moments_match

VALUES = np.random.default_rng(0).normal(288, 1, (60, 3, 4))


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def create_field(start=0, stop=20, name="sst", units="K", calendar="standard", **time):
    """Daily maps whose time coordinate is encoded."""
    offsets = time.get("offsets", np.arange(start, stop))
    attrs = {"units": time.get("time_units", "days since 2000-01-01"), "calendar": calendar}
    coords = {"time": ("time", offsets, attrs), "lat": [-9.0, 0, 9], "lon": [0.0, 90, 180, 270]}
    attrs = {"units": units} if units else {}
    return xr.DataArray(VALUES[start:stop], coords, ("time", "lat", "lon"), name, attrs)


def write_field(path, field):
    if path.endswith(".zarr"):
        field.to_dataset().to_zarr(path, mode="w", consolidated=False)
    else:
        field.to_netcdf(path, engine="scipy" if path.endswith("3") else "h5netcdf")
    return path


def decode_field(field):
    return xr.decode_cf(field.to_dataset())[field.name]


def update_twice(first, second, **options):
    sp.update("m.npz", write_field("a.nc", first))
    return sp.update("m.npz", write_field("b.nc3", second), **options).moments


def merge_saved_states(first, second, **options):
    sp.save(sp.accumulate(write_field("a.nc", first)), "a.npz")
    sp.save(sp.accumulate(decode_field(second)), "b.npz")
    return sp.merge(["a.npz", "b.npz"], **options)


def accumulate_files(first, second, **options):
    return sp.accumulate([write_field("a.nc", first), write_field("b.nc3", second)], **options)


def accumulate_objects(first, second, **options):
    return sp.accumulate([decode_field(first), decode_field(second).chunk()], **options)


def accumulate_stream(first, second, **options):
    return sp.accumulate(iter([first, decode_field(second)]), **options)


ROUTES = [accumulate_files, accumulate_objects, accumulate_stream, update_twice, merge_saved_states]
DISAGREEMENTS = [
    ({"units": "degC"}, "units 'degC'"),
    ({"name": "slp"}, "different variables"),
    ({"calendar": "360_day"}, "calendar '360_day'"),
]


@pytest.mark.parametrize("combine", ROUTES)
@pytest.mark.parametrize(("change", "message"), DISAGREEMENTS)
def test_disagreement_is_refused(combine, change, message):
    with pytest.raises(sp.StreamPCAError, match=message):
        combine(create_field(), create_field(20, 40, **change))


@pytest.mark.parametrize(("change", "message"), DISAGREEMENTS)
def test_transform_refuses_another_quantity(change, message):
    sp.save(sp.pca(create_field(), 2), "m.npz")
    field = create_field(**change)
    for source in field, field.chunk(), write_field("b.nc", field):
        with pytest.raises(sp.StreamPCAError, match=message):
            sp.load("m.npz").transform(source)


def test_transform_accepts_fitted_times_and_a_named_variable():
    model = sp.pca(create_field(), 2)
    scores = model.transform([create_field(name="tos")] * 2, variable="tos")
    np.testing.assert_allclose(scores[20:], model.transform(VALUES[:20]), atol=1e-12)


@pytest.mark.parametrize("combine", ROUTES)
def test_equivalent_metadata_is_accepted(combine):
    second = create_field(20, 40, units="kelvin", calendar="proleptic_gregorian")
    assert_moments_match(combine(create_field(), second), VALUES[:40].reshape(40, -1))


def test_source_without_units_does_not_hide_a_disagreement():
    fields = [create_field(units=None), create_field(20, 40), create_field(40, 60, units="degC")]
    with pytest.raises(sp.StreamPCAError, match="item 2 .*'degC', but item 1"):
        sp.accumulate(fields)


@pytest.mark.parametrize(
    ("first", "second", "are_equal"),
    [
        ("m s**-1", "m/s", True),
        ("degrees C", "Celsius", True),
        ("hPa", "millibars", True),
        ("psu", "PSU", True),
        ("hPa", "Pa", False),
        ("mm/day", "kg m-2 s-1", False),
        ("psu", "ids", False),
    ],
)
def test_unit_spellings(first, second, are_equal):
    if are_equal:
        assert Quantity(units=first).merge(Quantity(units=second), "a", "b").units == first
    else:
        with pytest.raises(sp.StreamPCAError, match="units"):
            Quantity(units=first).merge(Quantity(units=second), "a", "b")


@pytest.mark.parametrize("combine", ROUTES)
def test_repeated_times_are_refused_unless_allowed(combine, tmp_path):
    first, second = create_field(), create_field(20, 40, offsets=np.arange(10, 30))
    with pytest.raises(sp.StreamPCAError, match="2000-01-11 .* 9 more.*allow_duplicate_times"):
        combine(first, second)
    moments = combine(first, second, allow_duplicate_times=True)
    assert_moments_match(moments, VALUES[:40].reshape(40, -1))


@pytest.mark.parametrize("calendar", ["standard", "noleap"])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_times_are_compared_across_units(calendar, dtype):
    hours = {"offsets": np.arange(20), "time_units": "hours since 2002-01-01"}
    first = create_field(calendar=calendar, **hours)
    offsets = (365 + np.arange(19, 39) / 24).astype(dtype)
    second = create_field(
        20, 40, calendar=calendar, offsets=offsets, time_units="days since 2001-1-1"
    )
    for source in first, decode_field(first):
        with pytest.raises(
            sp.StreamPCAError, match="2002-01-01 19:00:00 is in both [^,]*[.] Repeated"
        ):
            sp.accumulate([source, second])


@pytest.mark.parametrize("units", ["months since 1960-01-01", "days since 0000-01-01"])
def test_unusual_time_units_are_compared(units):
    first, second = (create_field(start, start + 20, time_units=units) for start in (0, 19))
    assert sp.accumulate([first, second[1:]]).count == 39
    with pytest.raises(sp.StreamPCAError, match="is in both"):
        sp.accumulate([first, second])


def test_only_counted_rows_of_a_time_dimension_are_compared():
    fields = [create_field(), create_field(10, 30)]
    assert sp.accumulate(fields, rows=slice(20, None)).count == 20
    assert sp.accumulate(fields, sample_dims=("time", "lat")).count == 120
    with pytest.raises(sp.StreamPCAError, match="twice"):
        sp.accumulate(xr.concat(fields, "time"))
    path = write_field("a.nc", fields[0])
    assert sp.merge(sp.accumulate(path, part=(index, 3)) for index in range(3)).count == 20


def test_auxiliary_times_are_compared_only_along_a_time_dimension():
    fields = [create_field(), create_field(10, 30)]
    assert sp.accumulate([field.swap_dims(time="station") for field in fields]).count == 40
    paths = [write_field(f"{i}.nc", field.swap_dims(time="t")) for i, field in enumerate(fields)]
    with pytest.raises(sp.StreamPCAError, match="is in both"):
        sp.accumulate(paths)


def test_update_follows_growth_and_replacement(tmp_path):
    (tmp_path / "d").mkdir()
    for stop in 10, 20:
        write_field("d/a.nc", create_field(0, stop))
        sp.update("m.npz", "d")
    (tmp_path / "d/a.nc").unlink()
    write_field("d/b.nc", create_field(10, 40))
    before = (tmp_path / "m.npz").read_bytes()
    with pytest.raises(sp.StreamPCAError, match="is in both"):
        sp.update("m.npz", "d", on_change="keep")
    assert (tmp_path / "m.npz").read_bytes() == before
    moments = sp.update("m.npz", "d", on_change="replace").moments
    assert_moments_match(moments, VALUES[10:40].reshape(30, -1))


def merge_memory_states(first, second):
    sp.save(sp.accumulate(first), "a.npz")
    return sp.merge(["a.npz", sp.accumulate(iter([second]))])


@pytest.mark.parametrize(
    ("combine", "units", "calendar", "origin"),
    [
        (lambda *fields: sp.accumulate(fields), "months since 1960-01-01", "360", 0),
        (update_twice, "day as %Y%m%d.%f", "standard", 20000101.5),
        (merge_memory_states, "months since 1960-01-01", "360", 0),
    ],
)
def test_unparsed_times_are_compared_as_stored(combine, units, calendar, origin):
    first, overlapping, disjoint = (
        create_field(
            start,
            start + 10,
            calendar=calendar,
            time_units=units,
            offsets=origin + shift + np.arange(10),
        )
        for start, shift in [(0, 0), (10, 6), (10, 10)]
    )
    with pytest.raises(sp.StreamPCAError, match=rf"step {origin + 6} \(.* 3 more"):
        combine(first, overlapping)
    assert_moments_match(combine(first, disjoint), VALUES[:20].reshape(20, -1))


@pytest.mark.parametrize(
    "units",
    [
        ["hours"] * 2,
        ["hours since start"] * 2,
        ["hours since 0000-00-00 00:00:00"] * 2,
        ["months since 1960-01-01", "months since 1970-01-01"],
    ],
)
def test_equal_values_of_incomparable_times_are_accepted(units):
    fields = [
        create_field(start, start + 20, calendar="360", time_units=each, offsets=np.arange(20))
        for start, each in zip([0, 20], units, strict=True)
    ]
    assert_moments_match(sp.accumulate(fields), VALUES[:40].reshape(40, -1))


@pytest.mark.parametrize(
    ("dim", "attrs"),
    [
        ("lat", {}),
        ("j", {"units": "degrees_north"}),
        ("y", {"standard_name": "projection_y_coordinate"}),
    ],
)
def test_spatial_first_dimension_requires_sample_dims(dim, attrs):
    field = create_field().transpose("lat", "lon", "time").rename(lat=dim)
    field[dim].attrs = attrs
    for source in decode_field(field), write_field("a.nc3", field):
        with pytest.raises(sp.StreamPCAError, match="ambiguous.*sample_dims='time'"):
            sp.pca(source, 2)
        assert_moments_match(sp.accumulate(source, sample_dims="time"), VALUES[:20].reshape(20, -1))
        assert sp.accumulate(source, sample_dims=dim).count == 3


@pytest.mark.parametrize("dim", ["member", "station"])
def test_other_first_dimension_is_the_default(dim):
    field = create_field().transpose("lat", "time", "lon").rename(lat=dim)
    assert sp.accumulate(field.assign_coords(lat=(dim, [1, 2, 3]))).count == 3


def test_saved_state_with_spatial_samples_updates_and_transforms():
    field = create_field().transpose("lat", "lon", "time")
    model = sp.pca(field, 2, sample_dims=0)
    settings = replace(model.moments.settings, sample_dims=None)
    sp.save(sp.pca(replace(model.moments, settings=settings), 2), "m.npz")
    path = write_field("a.nc3", field + 1)
    np.testing.assert_allclose(sp.load("m.npz").transform(path), model.transform(field + 1))
    assert sp.update("m.npz", path).count == 6


def test_time_record_is_compact_and_exact():
    regular = TimeSteps(np.arange(10**5) * 3_600_000_000 + 10**15)
    assert len(json.dumps(regular.encode_runs())) < 60
    for times in regular, TimeSteps(np.array([5, UNKNOWN_TIME, -7, 9, 9])):
        assert TimeSteps.from_runs(times.encode_runs()) == times


@pytest.mark.parametrize("suffix", ["nc", "nc3", "zarr"])
def test_scalar_time_makes_a_file_one_sample(suffix):
    maps = list(create_field(0, 5))
    paths = [write_field(f"map{index}.{suffix}", each) for index, each in enumerate(maps)]
    sp.update("m.npz", paths[:3])
    model = sp.update("m.npz", paths, n_components=2)
    assert_moments_match(model.moments, VALUES[:5].reshape(5, -1))
    assert model.to_xarray()["mean"].dims == ("lat", "lon")
    for source in maps, iter(maps), [create_field(0, 2), *paths[2:]]:
        assert_moments_match(sp.accumulate(source), VALUES[:5].reshape(5, -1))
    model.transform(paths, out="scores.nc")
    scores = xr.load_dataset("scores.nc", decode_times=False)["scores"]
    assert scores["time"].values.tolist() == [0, 1, 2, 3, 4]
    np.testing.assert_allclose(scores, model.transform(maps), atol=1e-12)
    assert sp.accumulate(paths, sample_dims="time", columns=[5]).count == 5
    assert sp.accumulate(paths, sample_dims=0).count == 15
    with pytest.raises(sp.StreamPCAError, match="is in both"):
        sp.accumulate([*paths, maps[0]])


def test_state_with_the_latitudes_of_a_map_as_samples_is_refused():
    first, second = create_field(0, 2)
    sp.update("m.npz", write_field("a.nc", first.drop_vars("time")))
    with pytest.raises(sp.StreamPCAError, match="is one sample.*Fit a new state"):
        sp.update("m.npz", write_field("b.nc", second))


def test_ensemble_at_one_time_keeps_its_samples():
    members = create_field().drop_vars("time").rename(time="member")
    assert sp.accumulate(members.assign_coords(time=np.datetime64("2000-01-01"))).count == 20


@pytest.mark.parametrize("offset", [0, 0.1])
def test_longitudes_are_compared_modulo_360(offset):
    field = create_field()
    field = field.assign_coords(lon=field.lon + offset)
    shifted = field.assign_coords(lon=((field.lon + 180) % 360 - 180).astype("f4")).sortby("lon")
    model = sp.pca(field, 2)
    np.testing.assert_allclose(model.transform(shifted), model.transform(field), atol=1e-12)
    assert_moments_match(sp.accumulate([field[:9], shifted[9:]]), VALUES[:20].reshape(20, -1))
    mask = shifted[0] > 288
    expected = VALUES[:20, VALUES[0] > 288]
    for columns in mask, mask.T, VALUES[0] > 288:
        assert_moments_match(sp.accumulate(field, columns=columns), expected)
    assert_moments_match(model.moments.select(mask), expected)
    with pytest.raises(sp.StreamPCAError, match="different coordinates"):
        model.transform(field.assign_coords(lon=field.lon + 1))


def save_format_1_equivalent(path, **attrs):
    """Save the state of a file as 0.1.0 did, which ignored ``attrs`` and recorded no metadata."""
    moments = sp.accumulate(path, missing="drop")
    entries = (
        replace(entry, times=None, versions=(RowVersion(entry.processed_rows, None),))
        for entry in moments.manifest
    )
    features = replace(moments.features, quantity=Quantity())
    manifest = moments.manifest.with_entries(entries)
    sp.save(replace(moments, features=features, manifest=manifest, segments=()), "m.npz")
    with netCDF4.Dataset(path, "a") as dataset:
        dataset["sst"].setncatts(attrs)


@pytest.mark.parametrize("paths", [["a.nc", "b.nc"], ["b.nc"]])
def test_format_1_state_with_values_that_are_now_missing(paths):
    first = create_field(0, 40).copy()
    first[20, 1, 1] = -9999
    save_format_1_equivalent(write_field("a.nc", first), valid_min=0.0)
    write_field("b.nc", create_field(40, 60))
    with pytest.raises(sp.StreamPCAError, match='0.1.0, which ignored.*on_change="replace"'):
        sp.update("m.npz", paths)
    moments = sp.update("m.npz", paths, on_change="replace")
    assert_moments_match(moments, np.delete(VALUES, 20, 0).reshape(59, -1))


def test_format_1_state_gets_its_metadata_from_its_sources():
    save_format_1_equivalent(write_field("a.nc", create_field()), valid_min=0.0)
    with pytest.raises(sp.StreamPCAError, match="units"):
        sp.update("m.npz", write_field("b.nc", create_field(20, 40, units="degC")))
    with pytest.raises(sp.StreamPCAError, match="is in both"):
        sp.update("m.npz", write_field("b.nc", create_field(10, 40)))
    moments = sp.update("m.npz", write_field("b.nc", create_field(20, 40)))
    assert_moments_match(moments, VALUES[:40].reshape(40, -1))
