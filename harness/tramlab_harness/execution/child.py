"""The process of one run: it loads the plugins, warms up, and fits. Only here do they see data."""

import contextlib
import gc
import os
import random
import signal
import sys
import time
import traceback
import warnings
from itertools import takewhile
from multiprocessing.connection import Connection
from pathlib import Path
from types import LazyImportType

import numpy as np
import torch

import tramlab
from tramlab import CausalFlowDAG, FitWarning, PluginWarning, Recipe, Spec, UnsupportedError
from tramlab.toolkit import make_noise_data
from tramlab_missions import Split

from ..provenance import VERSIONED_PACKAGES, get_top_package
from ..storage.schema import RunStatus
from .jobs import Job, Measurement
from .processes import create_process_group
from .recipes import TruncatedRecipe
from .timer import run_timed_fit

SETUP_TIMEOUT_S = 20.0  # For loading a plugin with all that it imports.
_MAX_WARM_UP_ROWS = 600  # More than one batch. Every run pays for them.
_MAX_MESSAGE_LENGTH = 500  # It goes into a table cell.
_ORIGINAL_TIMERS = frozendict(
    {name: getattr(time, name) for name in ("perf_counter", "process_time", "monotonic", "time")}
)
_LIBRARY_DIRECTORIES = tuple(
    f"{Path(file).parent}{os.sep}"
    for file in (tramlab.__file__, torch.__file__, Path(__file__).parent)
)


def main(job: Job, scratch_directory: Path, pipe: Connection, supervisor_end: Connection) -> None:
    """Report the end of each phase of `job` through `pipe`, and finally its `Measurement`."""
    create_process_group()
    supervisor_end.close()  # Otherwise `pipe` would never signal the supervisor's death.
    if hasattr(signal, "alarm"):  # In case the supervisor is killed while this process hangs.
        signal.alarm(int(2 * SETUP_TIMEOUT_S + 3 * job.timeout_s))
    imports = _ImportTracker()
    warnings.simplefilter("ignore", PluginWarning)  # The command has shown it already.
    try:
        measurement = _run_phases(job, scratch_directory, imports, pipe)
    except BaseException as error:
        measurement = _to_failed_measurement(error)
    measurement.imported_modules = imports.list_new_modules()
    with contextlib.suppress(BrokenPipeError):
        pipe.send(measurement)


def _run_phases(
    job: Job, scratch_directory: Path, imports: _ImportTracker, pipe: Connection
) -> Measurement:
    config, workload = job.config, job.workload
    torch.set_num_threads(config.torch_threads)
    recipe = _load_recipe(job, scratch_directory)
    imports.resolve_lazy_imports()
    pipe.send("loaded")

    warm_up(workload.spec, workload.split, recipe, config.device, workload.scored_nodes)
    imports.resolve_lazy_imports()  # The warm-up may have imported more modules.
    flow = _initialize_fit(job)
    pipe.send("warm")
    pipe.recv()

    measurement = run_timed_fit(job, recipe, flow)
    pipe.send("fitted")
    pipe.recv()

    if config.device.startswith("cuda"):
        measurement.accelerator = torch.cuda.get_device_name(config.device)
    if torch.get_num_threads() != config.torch_threads:
        measurement.mark_invalid(f"the recipe set torch to {torch.get_num_threads()} threads")
    if patched := [n for n, timer in _ORIGINAL_TIMERS.items() if getattr(time, n) is not timer]:
        measurement.mark_invalid(f"the recipe replaced time.{patched[0]}")
    return measurement


def measure_in_process(job: Job, scratch_directory: Path) -> Measurement:
    """Execute `job` in this process, with no warm-up, timeout or memory limit."""
    try:
        return run_timed_fit(job, _load_recipe(job, scratch_directory), _initialize_fit(job))
    except Exception as error:
        return _to_failed_measurement(error)


def _load_recipe(job: Job, scratch_directory: Path) -> Recipe:
    for plugin_file in job.config.plugin_files:
        plugin_file.load_in_run(scratch_directory)
    return job.config.recipe.to_recipe()


def _initialize_fit(job: Job) -> CausalFlowDAG:
    """Return a new flow, and seed the global generators, in case the recipe draws from them."""
    flow = CausalFlowDAG(job.workload.spec, job.fit_seed, job.config.device)
    random.seed(job.fit_seed)
    np.random.seed(job.fit_seed % 2**32)
    torch.default_generator.manual_seed(job.fit_seed)
    return flow


def warm_up(
    spec: Spec, split: Split, recipe: Recipe, device: str, nodes: list[str] | None = None
) -> None:
    """Pay for imports and first calls with a short fit to noise in the shape of `split`."""
    rng = np.random.default_rng(0)
    train, val = (
        None if data is None else make_noise_data(spec, min(len(data), _MAX_WARM_UP_ROWS), rng)
        for data in (split.train, split.val)
    )
    with warnings.catch_warnings(action="ignore", category=FitWarning):
        flow = CausalFlowDAG(spec, device=device)
        flow.fit(train, val, TruncatedRecipe(recipe=recipe), nodes=nodes)
    gc.collect()


def _to_failed_measurement(error: BaseException) -> Measurement:
    if isinstance(error, UnsupportedError):
        return Measurement(RunStatus.UNSUPPORTED, str(error))
    return Measurement(RunStatus.ERROR, format_plugin_error(error))


def format_plugin_error(error: BaseException) -> str:
    """Return the type and message of `error` and its last line in a plugin, without local paths."""
    frames = traceback.extract_tb(error.__traceback__)
    frames[:] = [frame for frame in frames if not frame.filename.startswith(_LIBRARY_DIRECTORIES)]
    message = str(error).replace(str(Path.home()), "~")[:_MAX_MESSAGE_LENGTH]
    location = f" ({Path(frames[-1].filename).name}, line {frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {message}{location}"


class _ImportTracker:
    """Tracks the modules that are imported after its creation.

    It reads only the end of `sys.modules`: after a fork, touching every key would copy hundreds
    of pages.
    """

    def __init__(self) -> None:
        self._last_old_module = next(reversed(sys.modules))
        self._resolved: set[str] = set()

    def list_new_modules(self) -> list[str]:
        """Return their names in the order of import."""
        return list(takewhile(self._last_old_module.__ne__, reversed(sys.modules)))[::-1]

    def resolve_lazy_imports(self) -> None:
        """Execute the lazy imports of the plugins' new modules, transitively."""
        while names := [name for name in self.list_new_modules() if name not in self._resolved]:
            self._resolved.update(names)
            for name in names:
                if get_top_package(name) not in VERSIONED_PACKAGES:
                    _resolve_lazy_attributes(sys.modules.get(name))


def _resolve_lazy_attributes(module: object) -> None:
    for name, value in list(getattr(module, "__dict__", {}).items()):
        if type(value) is LazyImportType:
            with contextlib.suppress(Exception):  # It may be optional, and never used.
                getattr(module, name)
