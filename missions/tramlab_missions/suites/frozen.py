"""Loads `frozen.json`: the measurements that a version of the suites fixes.

The field names of the dataclasses are the keys of that file.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

_FROZEN_PATH = Path(__file__).with_name("frozen.json")


@dataclass(frozen=True, kw_only=True)
class FrozenValidation:
    """Evidence that the optimizer decides a workload's result, from draws not used for its targets.

    Attributes
    ----------
    start_gap
        Smallest gap of the initialization at the marginal distribution.
    linear_start_gap
        Smallest gap after `linear_start`, or None for a classical workload or a spline.
    hits
        Number of draws on which the baseline reached the practical target within the budget.
    draws
        Total number of draws.
    """

    start_gap: float
    linear_start_gap: float | None
    hits: int
    draws: int


@dataclass(frozen=True, kw_only=True)
class FrozenMeasurements:
    """One workload's references and targets, and the baseline's performance on it.

    NLLs are means over the test rows, keyed by fitted flexible node. A classical node has none,
    since its optimum depends on the draw.

    Attributes
    ----------
    references
        Reference NLLs.
    reference_recipes
        The recipe that produced each reference.
    reference_spread
        Largest gap among the runs that produced the references.
    true_nll
        NLLs under the simulation. Empty for real data.
    practical, tight
        Targets for the gap.
    budget_s
        Time budget in seconds on the machine that measured it. The harness calibrates its own.
    budget_work
        Work budget: three times the work of `baseline_updates`.
    baseline_s
        The baseline's median time to the practical target, in seconds.
    baseline_fit_s
        Median time of the baseline's complete fit without a budget, in seconds.
    baseline_log_sd
        Standard deviation over draws of the baseline's log time to the target.
    baseline_updates
        The baseline's median number of updates to the target, summed over the fitted nodes.
    slowest_node_updates
        The same median for the node that needs the most updates.
    worth
        Results of the workload validation.
    """

    references: Mapping[str, float]
    reference_recipes: Mapping[str, str]
    reference_spread: float
    true_nll: Mapping[str, float]
    practical: float
    tight: float
    budget_s: float
    budget_work: float
    baseline_s: float
    baseline_fit_s: float
    baseline_log_sd: float
    baseline_updates: int
    slowest_node_updates: int
    worth: FrozenValidation


@cache
def _read_frozen_file() -> dict[str, Any]:
    """Return the parsed content of `frozen.json`."""
    return json.loads(_FROZEN_PATH.read_bytes())


@cache
def load_frozen_measurements(workload_name: str) -> FrozenMeasurements:
    """Return the immutable entry of `frozen.json` for `workload_name`."""
    entry = _read_frozen_file()["workloads"][workload_name]
    per_node = {
        key: frozendict(entry[key]) for key in ("references", "reference_recipes", "true_nll")
    }
    return FrozenMeasurements(**entry | per_node | {"worth": FrozenValidation(**entry["worth"])})
