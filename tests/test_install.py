import os
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import zipfile

import pandas as pd
import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from support import ROOT

MISSION = 'workloads = ["anes96"]\nrecipes = ["auto"]\nbaseline = "auto"\nseeds = 1'


@pytest.mark.slow
def test_wheel_is_complete_and_runs_in_empty_directory(tmp_path):
    build_command = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build_command, cwd=ROOT, check=True)
    site_directory, working_directory = tmp_path / "site", tmp_path / "empty"
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site_directory)
    packages = {path.name for path in site_directory.iterdir() if path.suffix != ".dist-info"}
    assert packages == {"tramlab", "tramlab_plugins", "tramlab_harness", "tramlab_missions"}

    working_directory.mkdir()
    (working_directory / "m.toml").write_text(MISSION)
    # -S skips the editable install's path file, so only the wheel's own files can be imported.
    search_path = os.pathsep.join([str(site_directory), sysconfig.get_path("purelib")])
    for arguments in (["run", "m.toml"], ["new", "mine"]):
        subprocess.run(
            [sys.executable, "-S", "-m", "tramlab_harness", *arguments],
            cwd=working_directory,
            env=os.environ | {"PYTHONPATH": search_path},
            check=True,
        )
    assert list(pd.read_parquet(working_directory / "out/m/runs.parquet").status) == ["hit"]


def test_lower_bounds_equal_locked_stable_versions():
    lines = (ROOT / "constraints.txt").read_text().splitlines()
    locked = dict(line.split("==") for line in lines if not line.startswith("#"))
    assert [name for name, version in locked.items() if Version(version).is_prerelease] == []
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    groups = [project["dependencies"], *project["optional-dependencies"].values()]
    for requirement in (Requirement(text) for group in groups for text in group):
        if requirement.name != "tramlab":
            assert [bound.version for bound in requirement.specifier] == [locked[requirement.name]]


def test_make_rejects_older_python_in_one_line(tmp_path):
    shutil.copy(ROOT / "Makefile", tmp_path)
    (tmp_path / ".python-version").write_text(f"3.{sys.version_info.minor + 1}\n")
    process = subprocess.run(
        ["make", "-s", f"PYTHON={sys.executable}"], cwd=tmp_path, capture_output=True, text=True
    )
    assert process.returncode != 0
    assert process.stderr.count("\n") == 1
    assert "needs Python 3." in process.stderr
    assert not (tmp_path / ".venv").exists()
