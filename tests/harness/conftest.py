import sys

import pytest

from tramlab import plugins
from tramlab_harness.execution import pool


@pytest.fixture(autouse=True)
def isolate_directory_and_registry(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    plugins.cache_clear()


@pytest.fixture(autouse=True)
def use_in_process_workers(request, monkeypatch):
    """Start no worker process, unless the test is marked `isolated` or `slow`."""
    if not any(map(request.node.get_closest_marker, ("isolated", "slow"))):
        monkeypatch.setattr(pool, "SubprocessWorker", pool.InProcessWorker)
