import importlib
import sys
from pathlib import Path

import pytest

from tramlab import TramlabError, plugins
from tramlab_harness import provenance, run, system
from tramlab_harness.config import Config
from tramlab_harness.execution.session import create_run_config

LAZY_PLUGIN = """
import tramlab, tramlab_plugins
lazy import slow_helper
lazy import optional_and_absent

class LazyIRLS(tramlab_plugins.IRLS):
    def start(self, problem):
        if problem.train.rows > 5000:  # The warm-up has fewer.
            assert slow_helper.LOADED
        return super().start(problem)

tramlab_optimizers = tramlab.hookimpl(lambda: {"lazy_irls": LazyIRLS})
"""
CONSTANTS_MODULE = """
import math, time, numpy as np, tramlab, tramlab_plugins

RATE, POWER = 0.01, 2
SCALE: float = math.sqrt(POWER) * RATE
OPTIONS = {"beta": 0.9}
TABLE = np.array([1.0, 2.0])
START_TIME = time.time()
COUNTS = {"calls": 0}
call_count = 0

class Method(tramlab_plugins.IRLS):
    DAMPING = 0.5

def record_call():
    global call_count
    call_count += OPTIONS.get("beta")
    COUNTS["calls"] += 1

tramlab_optimizers = tramlab.hookimpl(lambda: {"method": Method})
"""


@pytest.fixture
def site_directory():
    """Return a directory on `sys.path` with the distribution `big` and the plain module `local`."""
    directory = Path("site").resolve()
    (directory / "big").mkdir(parents=True)
    (directory / "big/__init__.py").write_text("import os")
    (directory / "big-1.5.dist-info").mkdir()
    (directory / "big-1.5.dist-info/METADATA").write_text("Name: big\nVersion: 1.5\n")
    (directory / "big-1.5.dist-info/top_level.txt").write_text("big")
    (directory / "local.py").write_text("")
    sys.path.append(str(directory))
    return directory


def test_installed_package_is_tracked_by_version_in_any_directory(site_directory):
    Path("plugin.py").write_text("import big, local, torch")
    scan = provenance._DependencyScan()
    scan.add_file(Path("plugin.py"))
    assert scan.files == [Path("plugin.py"), site_directory / "local.py"]
    assert scan.versions == {"big": "1.5"}


def test_reinstalled_recipe_package_changes_digest(site_directory):
    original_digest = provenance.hash_code([], ["big"])
    (site_directory / "big/__init__.py").write_text("import sys")
    assert provenance.hash_code([], ["big"]) != original_digest


@pytest.mark.isolated
@pytest.mark.usefixtures("skip_report")
@pytest.mark.slow
def test_lazy_import_of_plugin_is_not_timed():
    Path("plugin.py").write_text(LAZY_PLUGIN)
    Path("slow_helper.py").write_text("import time\ntime.sleep(1)\nLOADED = True")
    workload, recipe = {"name": "stroke-ls", "options": {"rows": 5001}}, "lazy_irls"
    result = run(recipes=recipe, baseline=recipe, workloads=workload, seeds=1, plugins="plugin.py")
    assert list(result.runs.status) == ["hit"]
    assert result.runs.total_s[0] < 1


@pytest.fixture(params=["import", "plugin"])
def constants_module(request):
    """Yield a module with constants, and a function that prepares its recipe for a run."""
    path = Path("constants_module.py").resolve()
    path.write_text(CONSTANTS_MODULE)
    sys.path.append(str(path.parent))
    paths = [path] if request.param == "plugin" else []
    module = plugins().load_file(path) if paths else importlib.import_module(path.stem)

    def configure_run():
        config = Config.from_arguments("run", [module.Method], {"plugins": paths})
        return create_run_config(config, module.Method)

    yield module, configure_run
    del sys.modules[module.__name__]


@pytest.mark.parametrize(
    ("statement", "name"),
    [
        ("RATE = 0.1", "RATE"),
        ("SCALE = 1.0", "SCALE"),
        ("OPTIONS['beta'] = 0.5", "OPTIONS"),
        ("TABLE[0] = 3", "TABLE"),
        ("Method.DAMPING = 0", "Method.DAMPING"),
    ],
)
def test_constant_changed_in_calling_process_is_an_error(constants_module, statement, name):
    module, configure_run = constants_module
    configure_run()
    exec(statement, vars(module))
    with pytest.raises(
        TramlabError, match=f"^{name} is .* in this process, but .*constants_module"
    ):
        configure_run()


def test_module_state_and_edited_file_are_no_error(constants_module):
    module, configure_run = constants_module
    module.record_call()
    configure_run()
    Path(module.__file__).write_text(CONSTANTS_MODULE.replace("0.01", "0.125"))
    configure_run()


def test_local_version_changes_conditions_but_not_cluster_compatibility(monkeypatch):
    digests = []
    for version in ("2.16.0", "2.16.0+cpu", "2.17.0+cpu"):
        versions = system.get_versions() | {"torch": version}
        monkeypatch.setattr(provenance, "get_versions", versions.copy)
        digests.append((provenance.hash_tramlab_code(), provenance.hash_code([], [])))
    cluster_digests, condition_digests = zip(*digests)
    assert cluster_digests[0] == cluster_digests[1] != cluster_digests[2]
    assert len(set(condition_digests)) == 3
