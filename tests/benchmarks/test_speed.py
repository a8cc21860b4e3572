"""Speed gates. `make record` stores new expectations in test_speed.gates.json."""

import pytest

from support import KINDS, LINEAR, MIXED, fit_flow, make_data, make_one_node_spec
from tramlab import CausalFlowDAG, plugins
from tramlab_missions.synthetic import StrokeLinear, Vaca, Wide

DATA, VAL = make_data(2048), make_data(256, 1)
OPTIMIZER_NAMES = [
    name for name in plugins().get_classes("optimizers") if name not in ("mix", "handoff")
]


@pytest.mark.parametrize("edges", ["ls", "cs", "ci"])
@pytest.mark.parametrize("kind", KINDS)
def test_step_of_each_node_kind(tramlab_gate, kind, edges):
    spec, name = make_one_node_spec(kind, edges)
    tramlab_gate.work(lambda: fit_flow(spec, DATA, None, "adam", epochs=20, nodes=[name]))


@pytest.mark.parametrize("name", OPTIMIZER_NAMES)
def test_step_of_each_optimizer(tramlab_gate, name):
    spec, nodes = LINEAR if name == "irls" else MIXED, ["y", "k"] if name == "curves" else None
    if name == "multinomial":
        spec, nodes = make_one_node_spec("ordinal", "ci")[0], ["k"]
    tramlab_gate.work(lambda: fit_flow(spec, DATA, None, name, epochs=3, nodes=nodes))


def test_classical_fit(tramlab_gate):
    spec, data = StrokeLinear().spec(), StrokeLinear().split().train
    tramlab_gate.work(lambda: CausalFlowDAG(spec).fit_classical(data))


@pytest.mark.parametrize("fuse", [True, False, "auto"])
def test_fusion(tramlab_gate, fuse):
    workload = Wide(nodes=16, rows=500)
    spec, data = workload.spec(), workload.split().train
    tramlab_gate.work(
        lambda: fit_flow(spec, data, None, "adam", epochs=4, batch_size=64, fuse=fuse)
    )


def test_freezing(tramlab_gate):
    recipe = "mix(default=adam(freeze_patience=1, min_delta=1.0), nodes={'y': adam(epochs=30)})"
    tramlab_gate.work(lambda: fit_flow(MIXED, DATA, VAL, recipe))


@pytest.mark.parametrize("query", ["sample", "log_prob", "abduct"])
def test_queries(tramlab_gate, query):
    flow = fit_flow(Vaca().spec(), *Vaca().split()[:2], "adam", epochs=10)[0]
    arguments = (
        {"n": 20_000, "seed": 0} if query == "sample" else {"df": flow.sample(20_000, seed=0)}
    )
    tramlab_gate.work(lambda: getattr(flow, query)(**arguments))


@pytest.mark.parametrize(
    ("recipe", "workload", "min_speedup"),
    [
        ("auto", "stroke-ls", 2),
        # Like `auto`, but of fixed length: rounding moves an early stop, and so the operation
        # count.
        ("handoff(curves(rows=2000), eigen_adam(epochs=10))", "vaca-ci", None),
        ("lbfgs(epochs=30)", "stroke-ls", 1.5),
        ("adam(schedule=plateau, freeze_patience=50)", "stroke-ls", None),
        ("kfac(epochs=30)", "stroke-ls", None),
    ],
)
def test_time_to_target(tramlab_gate, recipe, workload, min_speedup):
    tramlab_gate.recipe(recipe, workload, min_speedup=min_speedup)
