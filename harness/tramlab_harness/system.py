"""This machine: its hardware, library versions, thread pools and cache directory."""

import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module, metadata
from pathlib import Path
from typing import Any

lazy import cpuinfo
lazy import torch
lazy from platformdirs import user_cache_path
lazy from threadpoolctl import threadpool_limits

# Every result stores their versions, so their source is never hashed.
LIBRARIES = ("torch", "numpy", "scipy", "pandas", "optuna", "pytorch_optimizer", "schedulefree")


@cache
def _read_cpu_info() -> dict[str, Any]:
    return cpuinfo.get_cpu_info()


@cache
def describe_hardware() -> str:
    """Return the processor's brand, the core count and the operating system. No host or user."""
    brand = _read_cpu_info().get("brand_raw") or platform.machine()
    return f"{brand}, {os.cpu_count()} cores, {platform.system()}"


def get_processor_features() -> list[Any]:
    """Return the CPUID fields that distinguish processors which a hypervisor gives one brand."""
    return [_read_cpu_info().get(key) for key in ("family", "model", "stepping", "flags")]


@cache
def get_versions() -> dict[str, str]:
    """Return the versions of Python, tramlab and `LIBRARIES`, by distribution name."""
    names = [package.replace("_", "-") for package in ("tramlab", *LIBRARIES)]
    return {"python": platform.python_version()} | {name: metadata.version(name) for name in names}


def strip_local_version(version: str) -> str:
    """Return `version` without the label of its build, as "2.16.0" for "2.16.0+cpu"."""
    return version.partition("+")[0]


def get_cache_directory() -> Path:
    """Return `$TRAMLAB_CACHE`, or else the user's cache directory for tramlab."""
    return Path(os.environ.get("TRAMLAB_CACHE") or user_cache_path("tramlab"))


@contextmanager
def limit_threads(thread_count: int) -> Iterator[None]:
    """Limit torch and every BLAS to `thread_count` threads, so that timings are comparable."""
    import_module("scipy.linalg")  # threadpoolctl only limits libraries that are loaded.
    previous_count = torch.get_num_threads()
    torch.set_num_threads(thread_count)
    try:
        with threadpool_limits(thread_count, user_api="blas"):
            yield
    finally:
        torch.set_num_threads(previous_count)
