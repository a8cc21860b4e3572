"""`tramlab benchmark`: time the library itself.

A suite is a generator of dataclasses, whose field names are the JSON keys and the table's columns.
"""

from dataclasses import asdict
from importlib.util import find_spec
from pkgutil import resolve_name
from typing import Literal

lazy from tramlab import TramlabError

from ...console import log_message
from ...report.formatting import Table, format_duration, format_ratio
from ...system import describe_hardware, get_versions
from .. import JsonFlag, Reply

_FORMAT_VERSION = 1
_SUITES = frozendict(
    peers="peers:measure_speedups",
    accuracy="peers:measure_accuracy",
    sizes="sizes:measure_sizes",
    scaling="scaling:measure_scaling",
    adapter="backends:measure_adapter_overhead",
    gpu="backends:measure_gpu_speedups",
)
_PEER_SUITES = ("peers", "accuracy", "sizes")
_PEER_PACKAGES = ("tramdag", "statsmodels")


def main(
    suite: Literal["peers", "accuracy", "sizes", "scaling", "adapter", "gpu"] = "peers",
    /,
    *,
    json: JsonFlag = False,
) -> Reply:
    """Time the library itself. The suites peers, accuracy and sizes need the 'peers' extra.

    Parameters
    ----------
    suite
        peers: the headline ratios. accuracy: NLLs on test rows beside tramdag's. sizes: every
        call, small and large. scaling: time and memory against size. adapter:
        torch optimizers beside the built-in ones. gpu: CUDA beside one CPU thread.
    """
    if suite in _PEER_SUITES and not all(map(find_spec, _PEER_PACKAGES)):
        raise TramlabError(
            f"The suite {suite!r} needs tramdag and statsmodels. "
            "Install tramlab with its 'peers' extra."
        )
    rows = []
    for result in resolve_name(f"{__name__}.{_SUITES[suite]}")():
        log_message(f"Timed: {result.work}")
        rows.append(asdict(result))
    columns = [key.removesuffix("_s").replace("_", " ") for key in rows[0]]
    cells = [[_format_cell(key, value) for key, value in row.items()] for row in rows]
    data = {
        "format_version": _FORMAT_VERSION,
        "hardware": describe_hardware(),
        "versions": get_versions(),
        "rows": rows,
    }
    return Reply(data, [Table(describe_hardware(), columns, cells)])


def _format_cell(key: str, value: str | float | None) -> str:
    """Format `value` by the suffix of `key`: as seconds, megabytes, nats, or else as a ratio."""
    if value is None or isinstance(value, str):
        return value or ""
    if key.endswith("_s"):
        return format_duration(value)
    if key.endswith("_mb"):
        return f"{value:.0f}"
    if key.endswith("_nll"):
        return f"{value:+.4f}"
    return format_ratio(value)
