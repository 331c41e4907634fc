import gc
import logging
import os

import pytest
from hypothesis import HealthCheck, settings

from streampca.execution.provenance import unwritten
from streampca.incremental import new_rows

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


# The S3 client must not ask a cloud's metadata service for credentials.
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"


@pytest.fixture
def disable_settle_delay(monkeypatch):
    """For tests whose writer is not running, so that there is no append to wait for."""
    monkeypatch.setattr(new_rows, "_RETRY_DELAYS_SECONDS", (0, 0))
    monkeypatch.setattr(unwritten, "_APPEND_SECONDS", 0)


@pytest.fixture(scope="module")
def cluster():
    """Two worker processes on loopback."""
    from distributed import LocalCluster

    environment = dict(os.environ)
    with LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0", "dashboard": False},
        silence_logs=logging.CRITICAL,
    ) as cluster:
        yield cluster
    # The nanny sets thread limits in this process's environment.
    os.environ.clear()
    os.environ.update(environment)
    gc.collect()


@pytest.fixture
def client(cluster):
    from distributed import Client

    with Client(cluster, set_as_default=False) as client:
        client.wait_for_workers(2)
        yield client


def pytest_collection_modifyitems(items):
    """Start the longest files first, so that the two test processes finish together."""
    items.sort(key=lambda item: item.path.name not in ("test_benchmarks.py", "test_docs.py"))
