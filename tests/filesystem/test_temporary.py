"""Removal of the temporary files of dead runs, and only those."""

import json
import os

import pytest

import streampca as sp
from streampca.filesystem.location import Location
from streampca.filesystem.temporary import (
    create_tag,
    get_temporary,
    hold_lease,
    remove_stale_files,
)


@pytest.mark.parametrize("protocol", ["file", "memory"])
def test_only_files_without_a_live_lease_are_removed(tmp_path, protocol):
    output = Location.parse(f"{protocol}://{tmp_path}/s+1.zarr")
    live, dead = (get_temporary(output, create_tag(), "partial") for _ in range(2))
    unrelated = output.get_hidden_sibling("backup")
    with hold_lease(output, live.path.split(".")[-2]):
        for location in live, dead, unrelated:
            output.fs.pipe_file(location.path, b"x")
        remove_stale_files(output)
        assert [location.exists() for location in (live, dead, unrelated)] == [True, False, True]


@pytest.mark.parametrize("is_same_host", [True, False])
def test_remote_lease_expires_only_with_a_process_of_this_host(tmp_path, is_same_host):
    output, tag = Location.parse(f"memory://{tmp_path}/s.zarr"), create_tag()
    lease, scores = (get_temporary(output, tag, suffix) for suffix in ("lease", "scores"))
    with hold_lease(output, tag):
        host_id, _ = json.loads(output.fs.cat_file(lease.path))
    owner = [host_id if is_same_host else "another host", 2**30]
    output.fs.pipe({lease.path: json.dumps(owner).encode(), f"{scores.path}/c/0/0": b"x"})
    remove_stale_files(output)
    assert scores.exists() == lease.exists() == (not is_same_host)


def test_output_is_restored_after_kill_between_renames(tmp_path):
    output = Location.parse(tmp_path / "s.zarr")
    os.makedirs(f"{get_temporary(output, create_tag(), 'old').path}/c")
    remove_stale_files(output)
    assert [*tmp_path.rglob("*")] == [tmp_path / "s.zarr", tmp_path / "s.zarr" / "c"]


def test_without_flock_save_removes_only_files_without_a_live_lease(tmp_path, disable_flock):
    output, tag = Location.parse(tmp_path / "m.npz"), create_tag()
    live, dead = (tmp_path / f".m.npz.{each}.partial" for each in (tag, create_tag()))
    with hold_lease(output, tag):
        live.touch()
        dead.touch()
        sp.save(sp.accumulate([[1.0]]), output.path)
    assert sorted(os.listdir(tmp_path)) == [live.name, "m.npz"]
