"""Starts or resumes a config's mission: prepares its workloads, and opens its result directory."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from tramlab import CausalFlowDAG, ContinuousNode, TramlabError
from tramlab.toolkit import RecipeTemplate

from ..config import BaseConfig, Config, RecipeSource
from ..console import log_message
from ..provenance import compute_digest, hash_code, list_local_files
from ..storage.directory import Manifest, ResultDirectory, open_directory
from ..storage.schema import ComparisonRole
from ..storage.serialization import to_jsonable
from ..system import describe_hardware
from ..workloads.prepared import PreparedWorkload, prepare_workloads
from .code_digest import validate_module_constants
from .jobs import RunConfig
from .pool import WorkerPool
from .recipes import PackedRecipe, pack_recipe
from .runner import JobRunner


@dataclass(frozen=True)
class BenchmarkSession:
    """A mission whose result directory this process has locked."""

    config: Config
    directory: ResultDirectory
    runner: JobRunner
    workloads: list[PreparedWorkload]


def create_run_config(config: Config, source: RecipeSource) -> RunConfig:
    """Return how the mission `config` runs the recipe `source`.

    If the mission tunes, search spaces in the recipe's text are at their midpoints.
    """
    files = config.plugin_files
    if isinstance(source, str) and config.tuning and not config.study:
        template = RecipeTemplate(source)
        recipe = pack_recipe(template.substitute(template.get_midpoint()), files)
        recipe = replace(recipe, source=source)
    else:
        recipe = pack_recipe(source, files)
    validate_module_constants(list_local_files([file.path for file in files], recipe.packages))
    return RunConfig(recipe.text, recipe, files, device=config.device, torch_threads=config.threads)


@contextmanager
def open_session(
    kind: str, config: Config, pool: WorkerPool, run_configs: Sequence[RunConfig], **keys: object
) -> Iterator[BenchmarkSession]:
    """Start or resume the mission `config`, of the given `kind`, in its result directory.

    Stored runs are kept while the code of `run_configs` is unchanged. For the kind "run", the first
    of these is the baseline. Further `keys` are part of the mission's identity.
    """
    if not config.device.startswith("cuda"):
        CausalFlowDAG({"x": ContinuousNode()}, device=config.device)  # Validates the name.
    elif not pool.is_cluster and not torch.cuda.is_available():
        raise TramlabError(f"The device {config.device!r} is not available on this machine.")
    workloads = prepare_workloads(config.workloads, config.base_directory)
    recipes = [run_config.recipe for run_config in run_configs]
    manifest = Manifest(
        mission=to_jsonable({"kind": kind, **config.to_stored(), **keys}),
        code=hash_conditions(config, pool, workloads, recipes),
        command=config.reproduce_command,
        baseline=run_configs[0].name if kind == "run" else ComparisonRole.BASELINE.value,
    )
    default_name = f"{config.command_name}-{compute_digest(manifest.identity)[:8]}"
    with open_directory(Path(config.out or Path("out", default_name)), manifest) as directory:
        if directory.store.runs:
            log_message(f"Resuming: {len(directory.store.runs)} finished runs are kept.")
        runner = JobRunner(pool, directory.store, config)
        yield BenchmarkSession(config, directory, runner, workloads)


def hash_conditions(
    config: BaseConfig,
    pool: WorkerPool,
    workloads: Sequence[PreparedWorkload],
    recipes: Sequence[PackedRecipe],
) -> str:
    """Return a digest of the code, the data and the machine. Runs are reused while it is equal."""
    packages = {*recipe.packages for recipe in recipes}
    return compute_digest(
        hash_code([file.path for file in config.plugin_files], packages),
        [recipe.digest for recipe in recipes],
        [workload.identity for workload in workloads],
        "cluster" if pool.is_cluster else describe_hardware(),
    )
