import os

import pytest
import torch
from hypothesis import settings

settings.register_profile("quick", max_examples=15, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")
torch.set_num_threads(1)

pytest_plugins = ["pytester"]


@pytest.fixture(scope="session", autouse=True)
def use_temporary_cache(tmp_path_factory):
    os.environ["TRAMLAB_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def skip_report(monkeypatch):
    """Write no page and no plots, which take longer than most tests' runs."""
    monkeypatch.setattr("tramlab_harness.commands.result.Result.write_report", lambda *_: None)
