"""After any sequence of changes, an update equals a fresh fit, or leaves the state unchanged.

For a long run, set STREAMPCA_STATEFUL_EXAMPLES to the number of examples of each test, and pass
--timeout=0.
"""

import itertools
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import zarr
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)

import streampca as sp
from streampca.execution.progress import ProgressTracker
from tests.helpers import assert_moments_match, create_rows, write_zarr
from tests.incremental.rows import write_parquet

pytestmark = pytest.mark.usefixtures("disable_settle_delay")
EXAMPLE_COUNT = int(os.environ.get("STREAMPCA_STATEFUL_EXAMPLES", "2"))
INDICES, ROW_COUNTS = st.integers(0, 10**4), st.integers(2, 300)


class UpdateMachine(RuleBasedStateMachine):
    """``contents`` maps each stored name to its rows. A subclass stores them."""

    def __init__(self, on_change, outcomes):
        super().__init__()
        self.on_change, self.outcomes = on_change, outcomes
        self.root = Path(tempfile.mkdtemp())
        self.state_path, self.checkpoint = self.root / "m.npz", self.root / "run.npz"
        self.directory = self.root / "data"
        self.directory.mkdir()
        self.contents, self.accepted_contents, self.kept_rows = {}, {}, []
        self.counter = itertools.count()

    def teardown(self):
        shutil.rmtree(self.root)

    def create_rows(self, row_count):
        return create_rows(row_count, 3, 1e6, next(self.counter))

    def create_name(self):
        return f"{next(self.counter)}{self.suffix}"

    def select_name(self, index):
        return list(self.contents)[index % len(self.contents)]

    def store(self, name, rows):
        self.contents[name] = rows
        self.write(self.directory / name, rows)

    def remove(self, name):
        path = self.directory / name
        shutil.rmtree(path) if path.is_dir() else path.unlink()
        return self.contents.pop(name)

    def update(self):
        options = {"checkpoint": self.checkpoint, "checkpoint_every": 0}
        return sp.update(self.state_path, self.directory, on_change=self.on_change, **options)

    def check_accepted(self):
        self.update()
        rows = np.concatenate([*self.contents.values(), *self.kept_rows])
        assert_moments_match(sp.load(self.state_path), rows, tolerance=1e-13)
        self.accepted_contents = dict(self.contents)

    def check_step(self, may_refuse=False, is_deferred=False):
        """After a refusal, the last accepted data is restored, which must be accepted again."""
        self.outcomes["steps"] += 1
        if is_deferred:
            return
        before = self.state_path.exists() and self.state_path.read_bytes()
        try:
            self.check_accepted()
        except sp.StreamPCAError:
            if not may_refuse:
                raise
            self.outcomes["refusals"] += 1
            assert self.state_path.read_bytes() == before
            for name in list(self.contents):
                self.remove(name)
            for name, rows in self.accepted_contents.items():
                self.store(name, rows)
            self.checkpoint.unlink(missing_ok=True)
            self.check_accepted()

    def begin_change(self):
        # Under "keep", a file that is both moved and changed is by assertion a new file.
        if self.on_change == "keep":
            self.check_accepted()

    @initialize(row_counts=st.lists(ROW_COUNTS, min_size=2, max_size=12), is_fit=st.booleans())
    def create_state(self, row_counts, is_fit):
        for row_count in row_counts:
            self.add_rows(row_count, 0)
        # A fit records no checksums, so under "keep" it would meet the third documented limit.
        if is_fit and self.on_change != "keep":
            sp.save(sp.pca(self.directory, 2), self.state_path)
        self.check_step()

    @rule(row_count=ROW_COUNTS, index=INDICES, is_deferred=st.booleans())
    def append(self, row_count, index, is_deferred):
        self.add_rows(row_count, index)
        self.check_step(is_deferred=is_deferred)

    @rule(index=INDICES, is_deferred=st.booleans())
    def touch(self, index, is_deferred):
        path = self.directory / self.select_name(index)
        files = sorted(file for file in [path, *path.rglob("*")] if file.is_file())
        os.utime(files[index % len(files)])
        self.check_step(is_deferred=is_deferred)

    @rule(index=INDICES, is_deferred=st.booleans())
    def rename(self, index, is_deferred):
        name, new_name = self.select_name(index), self.create_name()
        (self.directory / name).rename(self.directory / new_name)
        self.contents[new_name] = self.contents.pop(name)
        self.check_step(is_deferred=is_deferred)

    def move_directory(self, is_moved):
        """Together with another change. One source stays intact, by which it is recognized."""
        if is_moved and len(self.contents) > 2:
            self.check_accepted()
            self.directory = self.directory.rename(self.root / f"data{next(self.counter)}")

    @rule(index=INDICES, row=INDICES, is_moved=st.booleans())
    def edit(self, index, row, is_moved):
        self.begin_change()
        self.move_directory(is_moved and self.on_change != "keep")
        name = self.select_name(index)
        rows = self.contents[name] = self.contents[name].copy()
        rows[row % len(rows), row % 3] += 0.5
        self.write_row(self.directory / name, rows, row % len(rows))
        self.check_step(may_refuse=self.on_change != "replace")

    @rule(index=INDICES)
    def copy(self, index):
        self.check_accepted()
        name, new_name = self.select_name(index), self.create_name()
        (self.directory / name).copy(self.directory / new_name)
        self.contents[new_name] = self.contents[name]
        self.check_step(may_refuse=True)

    @precondition(lambda self: len(self.contents) > 1)
    @rule(index=INDICES, is_moved=st.booleans())
    def delete(self, index, is_moved):
        self.begin_change()
        self.move_directory(is_moved)
        rows = self.remove(self.select_name(index))
        self.kept_rows += [rows] * (self.on_change == "keep")
        self.check_step(may_refuse=self.on_change == "error")

    @precondition(lambda self: len(self.contents) > 1 and self.on_change != "keep")
    @rule(indices=st.tuples(INDICES, INDICES), is_reordered=st.booleans(), is_moved=st.booleans())
    def compact(self, indices, is_reordered, is_moved):
        self.move_directory(is_moved)
        rows = np.concatenate([self.remove(self.select_name(index)) for index in indices])
        self.store(self.create_name(), rows[::-1] if is_reordered else rows)
        self.check_step(may_refuse=self.on_change == "error")

    @rule(row_counts=st.lists(ROW_COUNTS, min_size=1, max_size=3), batch_count=st.integers(0, 4))
    def interrupt(self, row_counts, batch_count):
        self.check_accepted()
        for row_count in row_counts:
            self.add_rows(row_count, row_count)
        effects = itertools.chain([None] * batch_count, itertools.repeat(KeyboardInterrupt))
        advance = mock.patch.object(ProgressTracker, "advance", side_effect=effects)
        with advance, suppress(KeyboardInterrupt):
            self.check_accepted()
        self.check_step(is_deferred=True)


class ParquetMachine(UpdateMachine):
    suffix = ".parquet"

    def write(self, path, rows):
        write_parquet(path, rows)

    def write_row(self, path, rows, row):
        self.write(path, rows)

    def add_rows(self, row_count, index):
        self.store(self.create_name(), self.create_rows(row_count))


class ZarrMachine(UpdateMachine):
    """Rows are mostly appended to existing stores, of which some are sharded."""

    suffix = ".zarr"

    def write(self, path, rows):
        write_zarr(path, rows, chunks=(64, 3), shards=(128, 3) if len(rows) % 2 else None)

    def write_row(self, path, rows, row):
        zarr.open_array(path)[row] = rows[row]

    def add_rows(self, row_count, index):
        rows = self.create_rows(row_count)
        if not self.contents or (len(self.contents) == 1 and row_count % 3 == 0):
            self.store(self.create_name(), rows)
            return
        name = self.select_name(index)
        zarr.open_array(self.directory / name).append(rows)
        self.contents[name] = np.r_[self.contents[name], rows]

    @rule(index=INDICES, row=INDICES)
    def truncate(self, index, row):
        self.begin_change()
        name = self.select_name(index)
        rows = self.contents[name] = self.contents[name][: 2 + row % len(self.contents[name])]
        zarr.open_array(self.directory / name).resize(rows.shape)
        self.check_step(may_refuse=self.on_change != "replace")


@pytest.mark.parametrize("on_change", ["error", "replace", "keep"])
@pytest.mark.parametrize("machine", [ParquetMachine, ZarrMachine])
def test_update_equals_fresh_fit_or_refuses(machine, on_change):
    outcomes = {"steps": 0, "refusals": 0}
    run_state_machine_as_test(
        lambda: machine(on_change, outcomes),
        settings=settings(
            max_examples=EXAMPLE_COUNT,
            stateful_step_count=6 if EXAMPLE_COUNT == 2 else 40,
            suppress_health_check=list(HealthCheck),
        ),
    )
    print(machine.__name__, on_change, outcomes)
    assert outcomes["steps"] > outcomes["refusals"]
