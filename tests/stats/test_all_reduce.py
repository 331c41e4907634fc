"""`Accumulator.all_reduce` between two processes, with gloo."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import streampca as sp
from streampca.stats import accumulator as accumulator_module
from tests.backends.devices import copy_to_library, requires_gpu, torch
from tests.helpers import assert_moments_match, create_rows

X = create_rows(600, 5, 1e9)


def try_all_reduce(accumulator):
    try:
        return accumulator.all_reduce().moments
    except sp.StreamPCAError as error:
        return str(error)


def run_rank(rank, directory):
    """Save the outcome of each scenario, as this rank sees it."""
    store = f"file://{directory}/store"
    torch.distributed.init_process_group("gloo", store, rank=rank, world_size=2)
    outcomes, accumulator = {}, sp.Accumulator()
    outcomes["empty"] = try_all_reduce(accumulator)
    if rank == 1:
        accumulator.update(X[:100])
    outcomes["one rank"] = try_all_reduce(accumulator)
    accumulator.update(copy_to_library("torch", X[100:][rank::2]))
    outcomes["both ranks"] = try_all_reduce(accumulator)
    outcomes["repeated"] = try_all_reduce(accumulator)
    outcomes["same start"] = try_all_reduce(sp.Accumulator.from_moments(sp.accumulate(X)))
    path, accumulator = f"{directory}/{rank}.npz", sp.Accumulator().update(X[:200][rank::2])
    sp.save(accumulator.all_reduce(), path)
    outcomes["restored"] = try_all_reduce(sp.load(path).update(X[200:][rank::2]))
    restored = sp.load(path) if rank else sp.Accumulator()
    outcomes["restored on one rank"] = try_all_reduce(restored.update(X[200:][rank::2]))
    sp.save(accumulator.update(X[200:][rank::2]), path)
    outcomes["restored with local rows"] = try_all_reduce(sp.load(path))
    outcomes["features"] = try_all_reduce(sp.Accumulator().update(X[:, rank:]))
    outcomes["half_life"] = try_all_reduce(sp.Accumulator(half_life=5))
    accumulator_module.is_asynchronous = torch.is_tensor
    rows = X[rank::2].copy()
    rows[0] *= np.nan if rank else 1
    accumulator = sp.Accumulator().update(copy_to_library("torch", rows))
    outcomes["deferred error"] = try_all_reduce(accumulator)
    outcomes["after the error"] = try_all_reduce(accumulator)
    Path(directory, str(rank)).write_bytes(pickle.dumps(outcomes))
    torch.distributed.destroy_process_group()


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    """For each scenario, the outcome on each rank."""
    directory = tmp_path_factory.mktemp("ranks")
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", __name__, str(rank), directory],
            env=environment,
            cwd=Path(__file__).parents[2],
        )
        for rank in range(2)
    ]
    try:
        assert [process.wait(100) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    first, second = (pickle.loads((directory / rank).read_bytes()) for rank in "01")
    return {scenario: (first[scenario], second[scenario]) for scenario in first}


@pytest.mark.parametrize(
    ("scenario", "rows"),
    [
        ("one rank", X[:100]),
        ("both ranks", X),
        ("repeated", X),
        ("restored", X),
        ("restored on one rank", X),
        ("after the error", np.delete(X, 1, axis=0)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_every_rank_holds_each_row_once(outcomes, scenario, rows):
    first, second = outcomes[scenario]
    assert_moments_match(first, rows)
    np.testing.assert_array_equal(first.scatter, second.scatter)
    assert first.dropped == second.dropped == (scenario == "after the error")


@pytest.mark.parametrize(
    ("scenario", "message"),
    [
        ("same start", "Ranks 0 and 1 continue from states that have rows in common"),
        ("restored with local rows", "have rows in common"),
        ("features", "one has 5 features and the other 4"),
        ("half_life", "cannot be merged"),
        ("deferred error", "Rank 1: Batch 0"),
    ],
)
def test_every_rank_raises_the_same_error(outcomes, scenario, message):
    assert [message in outcome for outcome in outcomes[scenario]] == [True, True]


def test_empty_accumulators_stay_empty(outcomes):
    assert [moments.count for moments in outcomes["empty"]] == [0, 0]


def test_a_process_group_is_required():
    with pytest.raises(sp.StreamPCAError, match="init_process_group"):
        sp.Accumulator().all_reduce()


@requires_gpu
def test_nccl_keeps_the_matrix_on_the_gpu(tmp_path, monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("nccl", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        accumulator = sp.Accumulator().update(X[:300]).all_reduce()
        accumulator.update(copy_to_library("torch", X[300:])).all_reduce()
    finally:
        torch.distributed.destroy_process_group()
    assert accumulator.moments.covariance(on_device=True).is_cuda
    assert_moments_match(accumulator, X)


if __name__ == "__main__":
    run_rank(int(sys.argv[1]), sys.argv[2])
