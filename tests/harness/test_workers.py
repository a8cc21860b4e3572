"""Jobs in real processes: with copies of plugin files, and without fork."""

import gc
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

from tramlab_harness.execution import supervisor
from tramlab_harness.execution.child import measure_in_process
from tramlab_harness.execution.jobs import Job, RunConfig
from tramlab_harness.execution.pool import SubprocessWorker
from tramlab_harness.execution.recipes import pack_recipe
from tramlab_harness.provenance import PluginFile
from tramlab_harness.storage.schema import RunStatus
from tramlab_harness.workloads.prepared import prepare_workload

pytestmark = pytest.mark.isolated

PLUGIN_SOURCES = {
    "plugin.py": """
import dataclasses, os, tramlab, tramlab_plugins
import epoch_helper

@dataclasses.dataclass(frozen=True, kw_only=True)
class ShortAdam(tramlab_plugins.Adam):
    exit_code: int = 0

    def plan(self, node):
        if self.exit_code:
            os._exit(self.exit_code)
        return (tramlab_plugins.Adam(epochs=epoch_helper.EPOCHS),)

tramlab_optimizers = tramlab.hookimpl(lambda: {"short_adam": ShortAdam})
""",
    "epoch_helper.py": "from epoch_package.constants import EPOCHS",
    "epoch_package/__init__.py": "",
    "epoch_package/constants.py": "EPOCHS = 3",
}


@pytest.fixture(scope="module")
def plugin_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("plugin")


@pytest.fixture(scope="module")
def worker(plugin_directory):
    """Yield a worker that can import from the original's directory, as one beside a script can."""
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(plugin_directory)
        patch.setenv("PYTHONDONTWRITEBYTECODE", "1")
        worker = SubprocessWorker()
    yield worker
    worker.close()


@pytest.fixture
def plugin_file(plugin_directory):
    for name, source in PLUGIN_SOURCES.items():
        (plugin_directory / name).parent.mkdir(parents=True, exist_ok=True)
        (plugin_directory / name).write_text(source)
    yield PluginFile.from_path(plugin_directory / "plugin.py")
    for name in ("epoch_helper", "epoch_package", "epoch_package.constants"):
        del sys.modules[name]


def create_job(recipe, plugin_file):
    run_config = RunConfig(recipe, pack_recipe(recipe, [plugin_file]), (plugin_file,))
    workload = prepare_workload("anes96")
    return Job(workload, run_config, 1, budget_s=30, memory_gb=4, budget_work=1e9).to_portable()


@pytest.mark.parametrize("changed_file", [None, "plugin.py", "epoch_package/constants.py", "."])
def test_worker_runs_plugin_as_it_was_when_loaded(worker, plugin_file, changed_file):
    assert plugin_file.sources.keys() == PLUGIN_SOURCES.keys()
    job = create_job("short_adam", plugin_file)
    if changed_file == ".":  # As on a remote machine.
        shutil.rmtree(plugin_file.path.parent)
    elif changed_file:
        (plugin_file.path.parent / changed_file).write_text("EPOCHS = 1000 // 200")
    measurement = worker.run_job(job)
    assert measurement.fault is None, measurement.reason
    assert {node.epochs for node in measurement.nodes.values()} == {3}


def run_with_spawn(job, monkeypatch):
    monkeypatch.setattr(supervisor, "START_METHOD", "spawn")
    try:
        return supervisor.RunSupervisor(job, Path.cwd(), os.getppid()).run()
    finally:
        gc.unfreeze()


def test_spawned_run_matches_in_process_fit(plugin_file, monkeypatch):
    job = create_job("short_adam", plugin_file)
    measurement, expected = run_with_spawn(job, monkeypatch), measure_in_process(job, Path.cwd())
    assert measurement.fault is None, measurement.reason
    assert "epoch_helper" in measurement.imported_modules  # A fork would have inherited it.
    assert [s.work for s in measurement.snapshots] == [s.work for s in expected.snapshots]
    np.testing.assert_array_equal(measurement.snapshots[-1].weights, expected.snapshots[-1].weights)


@pytest.mark.slow
def test_exit_of_spawned_run_is_reported(plugin_file, monkeypatch):
    measurement = run_with_spawn(create_job("short_adam(exit_code=7)", plugin_file), monkeypatch)
    assert measurement.fault is RunStatus.ERROR
    assert "exited with code 7 in the warm-up" in measurement.reason
