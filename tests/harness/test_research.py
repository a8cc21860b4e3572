import json
import math
import sys
from dataclasses import asdict, astuple, replace
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch

from harness_support import has_ended, load_runs, wait_until, write_mission
from support import (
    ROOT,
    capture_problem,
    make_data,
    make_one_node_spec,
    make_perturbed_flow,
    run_cli,
)
from tramlab import Recipe, TramlabError, plugins
from tramlab_harness import ResearchResult, load, provenance
from tramlab_harness.research import InvalidProposalError, evaluator
from tramlab_harness.research.brief import (
    NodeProbe,
    estimate_conditioning,
    find_limiting_factor,
    list_field_leaders,
)
from tramlab_harness.research.command_proposer import CommandProposer
from tramlab_harness.research.evaluator import CandidateEvaluator
from tramlab_harness.research.ledger import Ledger
from tramlab_harness.research.mission import ResearchMission
from tramlab_harness.research.optuna_proposer import OptunaProposer
from tramlab_harness.storage.directory import read_manifest

MISSION = """
workloads = ["stroke-ls"]
held_out = [{ name = "stroke-ls", options = { rows = 2000 } }]
champion = "adam(epochs=120)"
"""
SHORT_MISSION = MISSION.replace("120", "60") + "budget_s = 0.5\n"
FAST_PLUGIN = """
import tramlab, tramlab_plugins

class Good(tramlab_plugins.IRLS):
    pass

@tramlab.hookimpl
def tramlab_optimizers():
    return {"good": Good}
"""
PROPOSER_SCRIPT = """
import json, sys
proposals, index = json.load(open("proposals.json")), len(json.load(sys.stdin)["attempts"])
print(json.dumps(proposals[index] if index < len(proposals) else None))
"""
WORK_MISSION = """
workloads = ["anes96"]
held_out = [{ name = "stroke-ls", options = { rows = 300 } }]
champion = "adam(epochs=2)"
metric = "work"
"""
HELPER_MODULE = """
import tramlab_plugins

class Good(tramlab_plugins.IRLS):
    def start(self, problem):
        assert {!r} == "valid", "the helper is faulty"
        return super().start(problem)
"""
IMPORTING_PLUGIN = """
import tramlab, edited_helper
tramlab_optimizers = tramlab.hookimpl(lambda: {"good": edited_helper.Good})
"""
BAD_PLUGINS = ROOT / "tests/bad_plugins.py"
LEDGER_PATH = Path("out/ledger.jsonl")


@pytest.fixture
def skip_report(monkeypatch):
    monkeypatch.setattr(ResearchResult, "write_report", lambda self, out: None)


def run_research(capsys, *options):
    return run_cli(capsys, "research", "mission.toml", "--out", "out", *options)


def submit_recipe(capsys, recipe, *options):
    return run_research(capsys, "--hypothesis", "h", "--submit", recipe, *options)


def read_ledger_table():
    return pd.read_parquet("out/ledger.parquet")


def group_seeds_by_stage(runs_json):
    return pd.DataFrame(json.loads(runs_json)).groupby("stage").seed.agg(set)


def raise_interrupt(*_):
    raise KeyboardInterrupt


@pytest.mark.slow
def test_loop_records_each_proposal_of_command_proposer(capsys):
    proposals = [
        {"recipe": "broken", "plugin_source": "def oops(:"},
        {"recipe": "faulty(behavior='patch_timer')", "plugin_file": str(BAD_PLUGINS)},
        {"recipe": "adam(epochs=120, min_delta=0.5)", "predicted_speedup": 1.0},
        {"recipe": "good", "plugin_source": FAST_PLUGIN, "predicted_speedup": 4.0},
        {"recipe": "good ", "plugin_source": "# The same again.\n" + FAST_PLUGIN},
        {"recipie": "adam"},
    ]
    Path("proposals.json").write_text(
        json.dumps([proposal | {"hypothesis": "<i>It wins.</i>"} for proposal in proposals])
    )
    Path("agent.py").write_text(PROPOSER_SCRIPT)
    write_mission(f'{MISSION}proposer = "command"\ncommand = ["{sys.executable}", "agent.py"]')

    exit_code, summary, _ = run_research(capsys)
    assert exit_code == 0
    assert summary["champion"] == "good"
    assert summary["total"]["held_out"]["speedup"] > 1
    assert "good" not in plugins().get_classes("optimizers")

    table = read_ledger_table()
    expected_verdicts = ["rejected", "rejected", "confirmed", "repeat", "rejected"]
    assert list(table.verdict.drop(2)) == expected_verdicts
    assert table.verdict[2] != "confirmed"
    expected_reasons = ("SyntaxError", "invalid", "", "faster", "experiment 4", "'recipe'")
    for expected, reason in zip(expected_reasons, table.reason, strict=True):
        assert expected in reason
    assert table.plugin_source[3] == FAST_PLUGIN
    seeds = group_seeds_by_stage(table.runs[3])
    assert len(seeds["confirmation"]) >= 10
    assert seeds["confirmation"].isdisjoint(seeds["screen"])
    events = map(json.loads, LEDGER_PATH.read_text().splitlines())
    event_types = [event["event"] for event in events if event.get("experiment") == 4]
    assert event_types == ["proposed", "confirming", "decided"]

    result = load("out")
    assert (result.champion, result.verdict) == ("good", "confirmed")
    assert result.speedup > 1
    assert "<i>" not in Path("out/report.html").read_text()
    assert Path("out/plots/progress.png").exists()


@pytest.mark.usefixtures("skip_report")
def test_mission_resumes_and_requires_new_segment_after_code_change(capsys, monkeypatch):
    write_mission(SHORT_MISSION + "max_experiments = 2")
    with monkeypatch.context() as patch:
        patch.setattr(CandidateEvaluator, "screen_candidate", raise_interrupt)
        assert submit_recipe(capsys, "adam(epochs=1)")[0] == 130
    assert list(read_ledger_table().hypothesis) == ["h"]
    assert read_ledger_table().verdict.isna().all()

    with LEDGER_PATH.open("a") as file:
        file.write('{"event": "partial')
    previous_content = LEDGER_PATH.read_bytes()
    exit_code, experiment, _ = submit_recipe(capsys, "adam(epochs=2)")
    assert (exit_code, experiment["verdict"]) == (1, "rejected")
    assert list(read_ledger_table().verdict) == ["rejected", "rejected"]
    assert LEDGER_PATH.read_bytes().startswith(previous_content)
    assert "budget of experiments is spent" in submit_recipe(capsys, "irls")[2]

    monkeypatch.setattr(provenance, "hash_tramlab_code", lambda: "edited")
    assert "changed since this mission began" in submit_recipe(capsys, "irls")[2]
    assert len(read_ledger_table()) == 2

    write_mission(SHORT_MISSION + "max_experiments = 20")
    previous_content = LEDGER_PATH.read_bytes()
    experiment = submit_recipe(capsys, "adam(epochs=1)", "--new-segment")[1]
    assert (experiment["experiment"], experiment["verdict"]) == (3, "rejected")
    assert submit_recipe(capsys, "adam(epochs=1)")[1]["repeat_of"] == 3
    assert LEDGER_PATH.read_bytes().startswith(previous_content)
    assert LEDGER_PATH.read_bytes().count(b'"event": "began"') == 2
    assert "changed before experiment 3" in load("out").answer[1]
    assert len(list(Path("out").glob("superseded-*/runs.parquet"))) == 1


@pytest.mark.isolated
@pytest.mark.usefixtures("skip_report")
@pytest.mark.slow
def test_submit_rejects_plugin_that_hangs(capsys):
    write_mission(SHORT_MISSION + "[acceptance]\nscreen_seeds = 1")
    exit_code, experiment, _ = submit_recipe(
        capsys, "faulty(behavior='block_forever')", "--plugin", BAD_PLUGINS
    )
    assert (exit_code, experiment["verdict"]) == (1, "rejected")
    assert experiment["reason"].startswith("timeout")


@pytest.mark.parametrize("name", ["autoresearch", "autoresearch-auto"])
def test_builtin_mission_matches_its_published_manifest(name):
    stored = ResearchMission.from_file("research", name, {}).to_stored()
    assert {"kind": "research", **stored} == read_manifest(ROOT / "results" / name).mission


def test_optuna_proposer_screens_field_leaders_then_mixes_by_kind_and_searches(tmp_path):
    (tmp_path / "good.py").write_text(FAST_PLUGIN)
    plugins().load_file(tmp_path / "good.py")
    winners = {"classical": "good", "ci": "eigen_adam", "cs": "handoff(curves"}

    def make_profile(recipes):
        costs = {
            kind: 1 if recipes.get(kind, "").startswith(winners[kind]) else 5 for kind in winners
        }
        costs["cs"] -= recipes.get("cs", "").count("Adan") / 2
        return {kind: {"y": {"seconds_to_settle": cost}} for kind, cost in costs.items()}

    brief = {
        "champion": "adam(epochs=9)",
        "champion_objective": math.log(5),
        "profile": make_profile({}),
        "nodes": {kind: {"y": {"kind": kind, "time": {"seconds": 9}}} for kind in winners},
        "field": list_field_leaders(),
        "attempts": [],
        "acceptance": {"min_speedup": 1.1},
    }
    proposals = []
    for index in range(32):
        proposals.append(proposal := OptunaProposer(None, tmp_path).propose(brief))
        profile = make_profile(proposal.notes.get("parts", {}))
        objective = fmean(math.log(nodes["y"]["seconds_to_settle"]) for nodes in profile.values())
        if not proposal.screen_only:
            brief["champion_objective"] = -9  # No later recipe is faster.
        attempt = asdict(proposal) | {
            "experiment": index,
            "nodes": profile,
            "objective": objective,
            "screen_speedup": 1.2,
            "verdict": "inconclusive",
        }
        brief["attempts"].append(json.loads(json.dumps(attempt)))

    assert proposals[0].recipe == brief["field"]["ci"][0]["recipe"]
    (confirmation,) = [proposal for proposal in proposals if not proposal.screen_only]
    mix = Recipe.parse(confirmation.recipe)
    for kind, prefix in winners.items():
        assert str(getattr(mix, kind)).startswith(prefix)
    assert "Adan" in str(mix.cs)
    assert confirmation.predicted_speedup == pytest.approx(250 ** (1 / 3))
    assert len({str(Recipe.parse(proposal.recipe)) for proposal in proposals}) == 31
    assert proposals[-1].notes["trials"].keys() == winners.keys()


def test_brief_screen_only_and_close_options_drive_one_mission(capsys):
    write_mission(
        'workloads = ["triangle-cs"]\nheld_out = ["stroke-ls"]\nchampion = "adam(epochs=3)"\n'
        'metric = "work"\ndriven_by = "a model"\n[acceptance]\nscreen_seeds = 1'
    )
    brief = run_research(capsys, "--brief")[1]
    node = brief["nodes"]["triangle-cs"]["x3"]
    assert (node["kind"], node["terms"]) == ("cs", ["LS('x1')", "CS('x2')"])
    assert node["weights"] > 16_000
    assert node["limit"] == "optimization"
    first_point, *_, last_point = node["learning_curve"]
    assert first_point["gap"] > last_point["gap"]
    assert last_point["steps"] == node["time"]["steps"] == 27
    assert brief["field"]["ci"][0]["speedup"] > 1
    assert "stroke" not in json.dumps(brief["nodes"])

    exit_code, experiment, _ = submit_recipe(capsys, "auto", "--screen-only")
    assert (exit_code, experiment["stage"], experiment["alpha"]) == (3, "screen", None)

    answer = " ".join(run_research(capsys, "--close")[1]["answer"])
    assert "driven by a model" in answer
    assert "closed from outside" in answer


def test_estimate_conditioning_matches_dense_eigenvalues():
    spec, name = make_one_node_spec("bernstein", "all")
    problem = capture_problem(make_perturbed_flow(spec, make_data()), name, make_data())
    matrix = problem.curvature().matrix()[0]
    is_active = matrix.diagonal() > 1e-8 * matrix.diagonal().max()
    matrix = matrix[is_active][:, is_active]
    scaled = matrix / torch.outer(*[matrix.diagonal().sqrt()] * 2)
    largest = torch.linalg.eigvalsh(matrix)[-1].item()
    expected = (
        largest,
        largest / matrix.diagonal().mean().item(),
        torch.linalg.eigvalsh(scaled)[-1].item(),
    )
    actual = estimate_conditioning(problem.curvature(), problem.generator)
    assert astuple(actual) == pytest.approx(expected, rel=0.05)


@pytest.mark.parametrize(
    ("nlls", "refinement_gains", "expected"),
    [
        ([2.0, 1.5, 1.1], (0.0, 0.0), "optimization"),
        ([2.0, 1.0, 1.1], (0.0, 0.0), "overfitting"),
        ([2.0, 1.5, 1.0], (0.05, -0.01), "overfitting"),
        ([2.0, 1.5, 1.0], (0.0005, 0.0), "the model"),
    ],
)
def test_find_limiting_factor_classifies_learning_curve(nlls, refinement_gains, expected):
    probe = NodeProbe(None, None, 0.0, 1.0, *refinement_gains)
    assert find_limiting_factor(np.array(nlls), probe) == expected


@pytest.mark.slow
def test_submit_rejects_candidate_with_higher_miss_rate_on_held_out_workloads(capsys):
    write_mission(
        MISSION.replace('"stroke-ls", options = { rows = 2000 }', '"vaca-ci", practical = 0.1')
        + "[acceptance]\nseeds = 12"  # With fewer, its low speedup may reject it first.
    )
    recipe = "mix(classical=irls, flexible=adam(epochs=1))"
    exit_code, experiment, _ = submit_recipe(capsys, recipe)
    assert (exit_code, experiment["stage"]) == (1, "held-out")
    assert "misses the target more often" in read_ledger_table().reason[0]
    seeds = group_seeds_by_stage(read_ledger_table().runs[0])
    assert len(seeds["confirmation"]) == len(seeds["held-out"]) == 12


@pytest.mark.parametrize(
    ("last_command", "error_type"), [("sleep 120", InvalidProposalError), ("exit 4", TramlabError)]
)
def test_command_proposer_kills_descendants_of_failed_command(last_command, error_type):
    script = f"(sleep 120 >/dev/null & echo $! >child.pid); {last_command}"
    mission = SimpleNamespace(command=["sh", "-c", script], command_timeout_s=0.5)
    with pytest.raises(error_type):
        CommandProposer(mission, Path()).propose({})
    wait_until(lambda: has_ended(int(Path("child.pid").read_text())), timeout=5)


@pytest.fixture
def force_verdicts(monkeypatch):
    """Return a function that sets fields of all later verdicts: main ones, and held-out ones."""

    def set_fields(held_out_fields):
        def build_forced_verdict(test, worker_count=1):
            fields = {"verdict": "confirmed", "reason": "faster", "faulty": False, "speedup": 2.0}
            if "stroke" in test.runs[0].workload:
                fields |= held_out_fields
            return replace(build_verdict(test, worker_count), **fields)

        monkeypatch.setattr(evaluator, "build_verdict", build_forced_verdict)

    build_verdict = evaluator.build_verdict
    return set_fields


@pytest.mark.usefixtures("skip_report")
@pytest.mark.parametrize(
    "arguments",
    [
        ["edited_helper.Good"],
        # One process would load the plugin only once, so this needs worker processes.
        pytest.param(["good", "--plugin", "ideas/plugin.py"], marks=pytest.mark.slow),
    ],
)
def test_edited_module_is_new_experiment_and_champion_keeps_its_source(
    capsys, force_verdicts, arguments
):
    write_mission(WORK_MISSION + "[acceptance]\nscreen_seeds = 1\nseeds = 2")
    Path("ideas").mkdir()
    Path("ideas/plugin.py").write_text(IMPORTING_PLUGIN)
    path = Path("ideas" if "--plugin" in arguments else "", "edited_helper.py")
    search_path, experiments = list(sys.path), []
    force_verdicts({})
    sources = [HELPER_MODULE.format("valid"), HELPER_MODULE.format("invalid")]
    for source in (*sources, "# A comment.\n" + sources[1]):
        path.write_text(source)
        experiments.append(submit_recipe(capsys, *arguments)[1])
        sys.path[:] = search_path  # As in a new process.
        sys.modules.pop("edited_helper", None)
    assert [e["verdict"] for e in experiments] == ["confirmed", "rejected", "repeat"]
    assert "the helper is faulty" in experiments[1]["reason"]
    stored = [experiment.module_sources for experiment in Ledger(Path("out")).experiments]
    assert stored[:2] == [{"edited_helper.py": source} for source in sources]

    closing = run_research(capsys, "--close")[1]["total"]["workloads"]
    sys.modules.pop("edited_helper", None)
    assert closing["workloads"][0]["hits"] == 2


@pytest.mark.usefixtures("skip_report")
@pytest.mark.parametrize(
    ("owner", "method"),
    [(CandidateEvaluator, "confirm_candidate"), (ResearchResult, "write_report")],
)
def test_interrupted_submission_returns_its_verdict(
    capsys, monkeypatch, force_verdicts, owner, method
):
    write_mission(WORK_MISSION + "max_experiments = 1\n[acceptance]\nscreen_seeds = 1\nseeds = 2")
    force_verdicts({})
    with monkeypatch.context() as patch:
        patch.setattr(owner, method, raise_interrupt)
        assert submit_recipe(capsys, "irls")[0] == 130
    exit_code, experiment, _ = submit_recipe(capsys, "irls")
    assert (exit_code, experiment["experiment"], experiment["verdict"]) == (0, 1, "confirmed")
    assert "budget of experiments is spent" in submit_recipe(capsys, "irls")[2]


@pytest.mark.usefixtures("skip_report")
@pytest.mark.parametrize(
    ("held_out_fields", "expected"),
    [
        ({"speedup": 7.654321}, "confirmed"),
        ({"speedup": 0.7654321}, "rejected"),
        ({"speedup": None}, "rejected"),
        ({"verdict": "rejected", "faulty": True, "reason": "an error on stroke-ls"}, "rejected"),
    ],
)
def test_proposer_learns_only_held_out_decision(capsys, force_verdicts, held_out_fields, expected):
    write_mission(WORK_MISSION + "[acceptance]\nscreen_seeds = 1\nseeds = 2")
    run_research(capsys, "--close")  # Logs the computation of the references.
    force_verdicts(held_out_fields)
    _, experiment, stderr = submit_recipe(capsys, "irls")
    assert (experiment["verdict"], experiment["stage"]) == (expected, "held-out")
    visible = json.dumps([experiment, stderr, run_research(capsys, "--brief")[1]["attempts"]])
    for secret in ("stroke", "654321", "0.77x", "Held out"):
        assert secret not in visible
    assert "held-out" in group_seeds_by_stage(read_ledger_table().runs[0])


def test_brief_noise_is_standard_deviation_of_log_ratio(capsys):
    champion = "adam(epochs=40, lr=0.05, batch_size=128)"
    write_mission(
        WORK_MISSION.replace("adam(epochs=2)", champion).replace(
            '"anes96"', '{ name = "anes96", practical = 0.02 }'
        )
    )
    noise = run_research(capsys, "--brief")[1]["noise"]["anes96"]
    work = load_runs().pivot(index="seed", columns="role", values="work_to_practical")
    log_ratios = np.log(work.candidate / work.baseline)
    assert 0 < noise == pytest.approx(np.sqrt(np.mean(log_ratios**2)))


@pytest.mark.usefixtures("skip_report")
def test_submit_uses_plugins_of_mission_and_advises_its_keys(capsys):
    Path("good.py").write_text(FAST_PLUGIN)
    write_mission(WORK_MISSION + 'plugins = ["good.py"]\n[acceptance]\nscreen_seeds = 1\nseeds = 2')
    exit_code, experiment, _ = submit_recipe(capsys, "good")
    assert exit_code == 3
    assert experiment["reason"].endswith("raise acceptance.seeds in a new mission")


@pytest.mark.usefixtures("skip_report")
def test_closing_comparison_divides_its_time_by_worker_count(capsys, force_verdicts):
    write_mission(WORK_MISSION + "[acceptance]\nscreen_seeds = 1\nseeds = 2")
    force_verdicts({})
    submit_recipe(capsys, "irls")
    closing = run_research(capsys, "--close", "--workers", 2)[1]["total"]["workloads"]
    runs = load_runs().query("workload == 'anes96' and seed > 1e9")
    assert closing["spent_s"] == pytest.approx(runs.wall_s.sum() / 2)
