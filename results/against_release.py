"""Times this checkout beside an earlier revision, in turns and on the same libraries.

    python results/against_release.py REVISION > release.json

Each side is a process that runs this file, and so it uses only what both revisions have.
"""

import json
import os
import pickle
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path
from statistics import median

import numpy as np
import pandas as pd
import torch

from tramlab import CausalFlowDAG, ContinuousNode, OrdinalNode
from tramlab_missions import synthetic

ROOT = Path(__file__).resolve().parent.parent
PACKAGES = ("core", "plugins", "harness", "missions")
SEEDS = range(5)
ROUNDS = 15
PLAIN = {"support": "real"} if "support" in ContinuousNode.__dataclass_fields__ else {}


def measure_cpu_time(function):
    start_time = time.process_time()
    function()
    return time.process_time() - start_time


def time_default_fit(edges, levels, train, test, seed):
    """Return the CPU time of building and fitting the node `y`, and its NLL on new rows."""

    def make_node(name, parents):
        if name in levels:
            return OrdinalNode(levels[name], parents)
        return ContinuousNode(parents, **PLAIN)

    spec = {name: make_node(name, {}) for name in edges} | {"y": make_node("y", edges)}
    start_time = time.process_time()
    flow = CausalFlowDAG(spec, seed)
    flow.fit(train, nodes=["y"], seed=seed)
    return time.process_time() - start_time, flow.nll(test, ["y"])["y"]


def time_classical_stroke():
    workload = synthetic.StrokeLinear()
    rows = workload.split()[0]
    flows = [CausalFlowDAG(workload.spec()) for _ in range(8)]
    return median(measure_cpu_time(lambda flow=flow: flow.fit_classical(rows)) for flow in flows)


def time_large_ordinal_node():
    rng = np.random.default_rng(0)
    parents = pd.DataFrame(rng.normal(size=(100_000, 10))).add_prefix("x")
    latent = parents @ rng.normal(0, 0.5, 10) + rng.logistic(size=len(parents))
    rows = parents.assign(y=np.searchsorted(np.linspace(-2.5, 2.5, 6), latent))
    node = OrdinalNode(7, dict.fromkeys(parents, "ls"))
    flow = CausalFlowDAG({**dict.fromkeys(parents, ContinuousNode()), "y": node})
    return measure_cpu_time(lambda: flow.fit_classical(rows, nodes=["y"]))


def fit_with_adam(workload, epochs, **options):
    train, val, _ = workload.split()
    flow = CausalFlowDAG(workload.spec())
    flow.fit(train, val, "adam", epochs=epochs, **options)
    return flow


def get_epoch_time(flow):
    return float(np.median(np.diff(flow.history["time"])))


def time_log_prob():
    flow = fit_with_adam(synthetic.Vaca(), epochs=20)
    rows = flow.sample(100_000, seed=0)
    return median(measure_cpu_time(lambda: flow.log_prob(rows)) for _ in range(3))


HOT_PATHS = {
    "fit_classical, stroke": time_classical_stroke,
    "one ordinal node, 100,000 rows": time_large_ordinal_node,
    "Adam epoch, vaca": lambda: get_epoch_time(fit_with_adam(synthetic.Vaca(), epochs=100)),
    "Adam epoch, triangle": lambda: get_epoch_time(fit_with_adam(synthetic.Triangle(), epochs=100)),
    "log_prob, 100,000 rows": time_log_prob,
    "fusion, 64 nodes at batch 64": lambda: get_epoch_time(
        fit_with_adam(synthetic.Wide(nodes=65), epochs=4, batch_size=64, fuse=True)
    ),
}


def serve_requests():
    """Answer each request on standard input, until that is closed."""
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    while sys.stdin.buffer.peek():
        name, arguments = pickle.load(sys.stdin.buffer)
        print(json.dumps(HOT_PATHS.get(name, time_default_fit)(*arguments)), flush=True)


def start_server(tree):
    """Start a process on the packages in `tree`, and return a function that sends it a request."""
    path = os.pathsep.join(str(Path(tree, package)) for package in PACKAGES)
    process = subprocess.Popen(
        [sys.executable, __file__],
        env=os.environ | {"PYTHONPATH": path, "OMP_NUM_THREADS": "1"},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    )

    def send_request(name, *arguments):
        pickle.dump((name, arguments), process.stdin)
        process.stdin.flush()
        return json.loads(process.stdout.readline())

    return send_request


def iter_hot_path_rows(former, present):
    for name in HOT_PATHS:
        _, *rounds = [(former(name), present(name)) for _ in range(1 + ROUNDS)]
        former_s, own_s = map(median, zip(*rounds))
        ratio = median(before / now for before, now in rounds)
        yield {"work": name, "former_s": former_s, "own_s": own_s, "ratio": ratio}


def iter_default_fit_rows(former, present):
    # The former revision lacks this module.
    from tramlab_harness.commands.benchmark.problems import generate_unseen_problems

    for name, edges, levels, train, test in generate_unseen_problems():
        for send_request in (former, present):  # A warm-up.
            send_request(name, edges, levels, train[:300], train[:300], 0)
        runs = np.array(
            [
                [
                    send_request(name, edges, levels, train, test, seed)
                    for send_request in (former, present)
                ]
                for seed in SEEDS
            ]
        )
        (former_s, former_nll), (own_s, own_nll) = np.median(runs, 0).tolist()
        yield {
            "work": name,
            "edge": "ci" if "ci" in edges.values() else "cs",
            "rows": len(train),
            "former_s": former_s,
            "own_s": own_s,
            "ratio": former_s / own_s,
            "former_nll": former_nll,
            "own_nll": own_nll,
            "former_nll_range": float(np.ptp(runs[:, 0, 1])),
        }


def compare_with_revision(revision):
    with tempfile.TemporaryDirectory() as tree:
        archive = subprocess.check_output(["git", "archive", revision, *PACKAGES], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", tree], input=archive, check=True)
        servers = start_server(tree), start_server(ROOT)
        result = {
            "revision": revision,
            "processor_kernels": torch.backends.cpu.get_cpu_capability(),
            "default_fit": list(iter_default_fit_rows(*servers)),
            "hot_paths": list(iter_hot_path_rows(*servers)),
        }
    print(json.dumps(result, indent=1))


if __name__ == "__main__":
    compare_with_revision(sys.argv[1]) if sys.argv[1:] else serve_requests()
