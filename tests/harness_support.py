"""What the harness's tests share."""

import shutil
import sys
import time
from pathlib import Path

import psutil

from support import ROOT
from tramlab_harness.storage.schema import Run
from tramlab_harness.storage.serialization import to_arrow_table
from tramlab_harness.storage.tables import read_runs

CLI_COMMAND = [sys.executable, "-m", "tramlab_harness"]
SMALL_MISSION = """
workloads = ["stroke-ls"]
recipes = ["irls", "lbfgs(epochs=30)"]
baseline = "irls"
seeds = {}
"""


def write_mission(text):
    Path("mission.toml").write_text(text)
    return "mission.toml"


def load_runs(directory="out"):
    """Return the runs in `directory` as a frame, including the pending ones."""
    return to_arrow_table(Run, read_runs(Path(directory))).to_pandas()


def copy_fixture(name):
    """Copy the stored fixture `name` to `out`."""
    return shutil.copytree(ROOT / "tests/stored" / name, Path("out"))


def read_contents(directory):
    files = (path for path in Path(directory).rglob("*") if path.is_file() and path.name != ".lock")
    return {path: path.read_bytes() for path in files}


def wait_until(condition, timeout=90):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
