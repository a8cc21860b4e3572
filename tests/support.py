"""Data and helpers that several test files use."""

import json
import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from tramlab import (
    CS,
    LS,
    CausalFlowDAG,
    ContinuousNode,
    I,
    Optimizer,
    OrdinalNode,
    Status,
    Stepper,
)
from tramlab_harness.cli import main

ROOT = Path(__file__).parent.parent
SMALL = {"ci_hidden": (4, 3), "cs_hidden": (5, 4)}
KINDS = ("bernstein", "spline", "affine", "ordinal")
EDGES = {
    "root": {},
    "ls": {"a": "ls", "g": "ls"},
    "cs": {"a": "cs", "g": "cs"},
    "ci": {"a": "ci", "g": "ci"},
    "all": {"a": "ci", "g": "ls", "b": "cs"},
    "joint": [CS("a", "g"), LS("b")],
    "additive": [I("a"), I("g"), CS("b")],
}
LINEAR = {
    "a": ContinuousNode(),
    "g": OrdinalNode(3, {"a": "ls"}),
    "y": ContinuousNode({"a": "ls", "g": "ls"}),
    "k": OrdinalNode(4, {"a": "ls", "g": "ls"}),
}
MIXED = LINEAR | {
    "y": ContinuousNode({"a": "ci", "g": "ls"}),
    "k": OrdinalNode(4, {"a": "cs", "g": "ls"}, **SMALL),
}


def make_data(n=600, seed=0):
    """Return `n` rows of continuous `a`, `b`, `y` and ordinal `g`, `k` from a linear TRAM-DAG."""
    rng = np.random.default_rng(seed)
    a, b = rng.normal(size=(2, n))
    g = np.searchsorted([-1, 1], 0.8 * a + rng.logistic(size=n))
    k = np.searchsorted([-1, 0.5, 2], a + 0.5 * g + rng.logistic(size=n))
    return pd.DataFrame(
        {"a": a, "b": b, "g": g, "y": 1.5 * a - 0.5 * g + rng.logistic(size=n), "k": k}
    )


def make_one_node_spec(kind, edges):
    """Return a spec whose last node has the given `kind` and `edges`, and that node's name."""
    parents = {"a": ContinuousNode(), "b": ContinuousNode(), "g": OrdinalNode(3)}
    options = SMALL | {"parents" if isinstance(EDGES[edges], dict) else "terms": EDGES[edges]}
    if kind == "ordinal":
        return parents | {"k": OrdinalNode(4, **options)}, "k"
    return parents | {"y": ContinuousNode(transform=kind, **options)}, "y"


def make_perturbed_flow(spec, data):
    """Return a float64 flow for `data`, with random weights far from their initial values."""
    flow = CausalFlowDAG(spec).double()
    flow.start_at_marginal(data)
    generator = torch.Generator().manual_seed(1)
    for weights in flow.parameters():
        weights.data += 0.3 * torch.randn(weights.shape, generator=generator, dtype=torch.float64)
    return flow


def capture_problem(flow, name, data):
    """Return the float64 problem that an optimizer receives for the node `name`."""
    problems = []

    class NoOpStepper(Stepper):
        def step(self, batch):
            return Status.STALLED

    class CapturingOptimizer(Optimizer):
        dtype = torch.float64

        def start(self, problem):
            problems.append(problem)
            return NoOpStepper(problem)

    flow.fit(data, optimizer=CapturingOptimizer(), nodes=[name])
    return problems[0]


def fit_flow(spec, data, val=None, optimizer="auto", **options):
    """Fit a new flow for `spec`, and return it with its `FitResult`."""
    flow = CausalFlowDAG(spec)
    return flow, flow.fit(data, val, optimizer, **options)


def get_weights(flow, name):
    """Return a copy of the flat weights of the node `name`."""
    return flow.node(name).weights.detach().clone()


def get_reference_path(name):
    """Return the path of the file `name` in TRAMLAB_REFERENCE_DATA, or skip the test."""
    directory = os.environ.get("TRAMLAB_REFERENCE_DATA")
    if not directory:
        pytest.skip("TRAMLAB_REFERENCE_DATA is not set")
    return Path(directory, name)


def load_reference_case(name):
    """Return the spec, data and reference values of `name` in TRAMLAB_REFERENCE_DATA, or skip."""
    reference = json.loads(get_reference_path(f"{name}.json").read_text())
    data = pd.read_csv(get_reference_path(f"{name}.csv"))
    return make_reference_spec(reference["nodes"]), data, reference


def make_reference_spec(nodes):
    """Return the classical spec for the `nodes` table of a reference case."""
    spec = {}
    for name, table in nodes.items():
        parents = dict.fromkeys(table["parents"], "ls")
        if "levels" in table:
            spec[name] = OrdinalNode(table["levels"], parents)
        else:
            spec[name] = ContinuousNode(parents, support="real")
    return spec


def run_cli(capsys, *arguments):
    """Run the CLI with --json, and return the exit code, the parsed output and standard error."""
    capsys.readouterr()
    exit_code = main([*map(str, arguments), "--json"])
    stdout, stderr = capsys.readouterr()
    return exit_code, json.loads(stdout) if stdout else None, stderr
