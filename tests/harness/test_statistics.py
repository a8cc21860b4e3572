from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from tramlab_harness.commands.calibrate import resample_calibration
from tramlab_harness.report.tables import format_speedup
from tramlab_harness.statistics.leaderboard import compute_profile_score
from tramlab_harness.statistics.runs import compute_median_cost, find_settling_index
from tramlab_harness.statistics.sequential_test import (
    SequentialTest,
    StoppingCriteria,
    compute_log_e_value,
)
from tramlab_harness.statistics.speedup import StratifiedMean, estimate_paired_speedup, pair_runs
from tramlab_harness.statistics.verdict import build_verdict
from tramlab_harness.storage.schema import NodeRun, Run, RunStatus

COUNTS = ("epochs", "steps", "forward_rows", "backward_rows", "curvature_rows", "validation_rows")


def make_runs(role, times, workload="w", final_gap=0.0, status="miss"):
    """Return a run for each of `times`: a hit at that time, or for None a run with `status`."""
    counts = dict.fromkeys(COUNTS, 10)
    node = NodeRun(name="x", classical=True, status="", final_gap=final_gap, seconds=1, **counts)
    common = dict.fromkeys(("run_id", "recipe", "label", "contestant", "role"), role)
    common |= dict.fromkeys(("hardware", "versions", "fingerprint"), "h")
    common |= {"practical": 1, "tight": 1, "budget_s": 9.0, "workload": workload}
    return [
        Run(
            **common,
            seed=seed,
            status=RunStatus("hit" if time else status),
            time_to_practical_s=time,
            steps_to_practical=10 if time else None,
            nodes=(node,),
            work_to_practical=round(1e6 * time) if time else None,
            total_s=5.0,
            wall_s=5.1,
        )
        for seed, time in enumerate(times)
    ]


def sample_times(median, seed):
    return (median * np.random.default_rng(seed).lognormal(0, 0.08, 10)).tolist()


def decide_verdict(*run_lists):
    return build_verdict(
        SequentialTest([*runs for runs in run_lists], StoppingCriteria(seed_count=10))
    )


BASELINE_RUNS = make_runs("baseline", sample_times(1, 0))
FAST_TIMES = sample_times(0.5, 1)


def test_fixed_interval_is_paired_t_interval():
    times, baseline_times = sample_times(1, 0), sample_times(2, 1)
    pairs = pair_runs(make_runs("candidate", times)[::-1], make_runs("baseline", baseline_times))
    estimate = estimate_paired_speedup(pairs)
    expected = stats.ttest_rel(np.log(baseline_times), np.log(times)).confidence_interval()
    assert (estimate.low, estimate.high) == pytest.approx(tuple(np.exp(expected)))


def test_confidence_sequence_error_rate_is_below_alpha_but_not_far_below():
    error_count = 0
    for strata in np.random.default_rng(0).normal(size=(1000, 3, 25)) + [[-1], [0], [1]]:
        estimates = [StratifiedMean.from_strata(strata[:, :n].tolist()) for n in range(2, 26)]
        error_count += any(abs(e.mean) > e.compute_margin(0.05, True) for e in estimates)
    # A third of alpha is spent by this sample size. An interval 10% wider has only 6 errors.
    assert 10 <= error_count <= 50
    assert estimates[-1].compute_margin(0.05, True) < 1.7 * estimates[-1].compute_margin(0.05)


@pytest.mark.parametrize("count", [10, 30, 300])
def test_confidence_sequence_ends_where_mixture_likelihood_ratio_is_one_over_alpha(count):
    estimate = StratifiedMean(0.0, 1.0, effective_count=count, degrees_of_freedom=count - 1)
    t_value = estimate.compute_margin(0.05, is_sequential=True) * np.sqrt(count)
    # With a normal prior of precision 3 on the effect size, the t statistic is a scaled t variable.
    mixture_density = stats.t.pdf(t_value, count - 1, scale=np.sqrt(1 + count / 3))
    assert mixture_density / stats.t.pdf(t_value, count - 1) == pytest.approx(1 / 0.05)


@pytest.mark.parametrize(("miss_count", "other_count"), [(0, 0), (7, 2), (1, 9)])
def test_e_value_of_excess_misses_is_martingale(miss_count, other_count):
    next_log_values = [
        compute_log_e_value(miss_count + 1, other_count),
        compute_log_e_value(miss_count, other_count + 1),
    ]
    expected = np.exp(compute_log_e_value(miss_count, other_count))
    assert np.exp(next_log_values).mean() == pytest.approx(expected)


def test_confirmation_rates_of_planted_effects_are_within_bounds():
    rng, runs = np.random.default_rng(0), []
    for workload in "abcdefghij":
        for role in ("candidate", "baseline"):
            times = [time if time < 9 else None for time in rng.lognormal(1.3, 0.45, 30)]
            runs += make_runs(role, times, workload)
    runs = [replace(run, total_s=0.5, wall_s=0.6, nodes=()) for run in runs]
    calibration = resample_calibration(runs, comparison_count=20, small_speedup=1.25)
    assert [case.truth for case in calibration.cases if not case.is_within_bounds] == []
    assert calibration.cases[-1].median_s <= 60


def test_verdict_names_slower_workload():
    verdict = decide_verdict(
        make_runs("candidate", sample_times(0.64, 1)),
        BASELINE_RUNS,
        make_runs("candidate", sample_times(1.35, 2), "v"),
        make_runs("baseline", sample_times(1, 3), "v"),
    )
    assert verdict.slower == ["v"]
    assert "slower on v" in " ".join(verdict.notes)


def test_inconclusive_verdict_forecasts_required_pairs():
    verdict = decide_verdict(make_runs("candidate", sample_times(0.94, 1)), BASELINE_RUNS)
    assert verdict.more_pairs > 0
    assert "--seeds" in verdict.notes[-1]


def test_work_verdict_notes_longer_time_and_requires_counted_work():
    def set_work(runs, work, cpu_s):
        counters = {"budget_work": 1e9, "work_to_practical": work, "total_work": work}
        return [replace(run, cpu_s=cpu_s, **counters) for run in runs]

    baseline_runs = set_work(BASELINE_RUNS, 2000, cpu_s=1)
    candidate_runs = make_runs("candidate", sample_times(2, 1))
    counted = decide_verdict(set_work(candidate_runs, 1000, cpu_s=2), baseline_runs)
    assert counted.verdict == "confirmed"
    assert "less work but more time" in counted.notes[1]
    uncounted = decide_verdict(set_work(candidate_runs, 10, cpu_s=2), baseline_runs)
    assert uncounted.verdict == "inconclusive"
    assert "work.declare" in uncounted.reason


@pytest.mark.parametrize(
    ("candidate_runs", "expected"),
    [
        (make_runs("candidate", FAST_TIMES), "confirmed"),
        (make_runs("candidate", sample_times(1.0, 0)), "rejected"),
        (make_runs("candidate", sample_times(0.94, 1)), "inconclusive"),
        (make_runs("candidate", [*FAST_TIMES[:9], None]), "inconclusive"),
        (make_runs("candidate", [*FAST_TIMES[:9], None], status="timeout"), "rejected"),
        (make_runs("candidate", FAST_TIMES, final_gap=1e-4), "rejected"),
    ],
    ids=["faster", "equal", "small gain", "one miss", "one timeout", "inexact"],
)
def test_verdict_follows_decision_rules(candidate_runs, expected):
    assert decide_verdict(candidate_runs, BASELINE_RUNS).verdict == expected


def test_nearly_exact_baseline_does_not_require_exact_candidate():
    candidate_runs = make_runs("candidate", FAST_TIMES, final_gap=2e-5)
    baseline_runs = make_runs("baseline", sample_times(1, 0), final_gap=6e-6)
    assert decide_verdict(candidate_runs, baseline_runs).verdict == "confirmed"


def test_too_few_seeds_or_larger_slowdown_elsewhere_prevent_confirmation():
    fast_runs = make_runs("candidate", FAST_TIMES)
    assert decide_verdict(fast_runs[:9], BASELINE_RUNS[:9]).verdict == "inconclusive"
    other_runs = make_runs("candidate", sample_times(2.4, 2), "v")
    other_runs += make_runs("baseline", sample_times(1, 3), "v")
    assert decide_verdict(fast_runs, BASELINE_RUNS, other_runs).verdict == "rejected"


def test_miss_is_infinite_in_median_and_makes_speedup_a_bound():
    mostly_misses, hits = (
        make_runs("candidate", [1.0, None, None]),
        make_runs("baseline", [1.0] * 3),
    )
    assert compute_median_cost(run.time_to_practical_s for run in mostly_misses) is None
    sides = [(hits, mostly_misses), (mostly_misses, hits), (mostly_misses, mostly_misses)]
    texts = [format_speedup(estimate_paired_speedup(pair_runs(*pair))) for pair in sides]
    assert texts == ["≥ 4.33x", "≤ 0.23x", "unknown"]


def test_runs_on_different_hardware_are_not_paired():
    other_runs = [replace(run, hardware="other") for run in BASELINE_RUNS]
    assert pair_runs(make_runs("candidate", FAST_TIMES), other_runs) == []


def test_profile_score_is_mean_height_of_profile():
    ratios = np.array([1, 1.5, 3, 7, np.inf])
    expected = (ratios <= np.linspace(1, 4, 30_001)[:, None]).mean()
    assert compute_profile_score(ratios) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("gaps", "expected"), [([5, 0, 5, 0, 0], 3), ([0, 0], 0), ([0, 5], None), ([0, np.nan, 0], 2)]
)
def test_settling_index_requires_gap_to_stay_within_target(gaps, expected):
    assert find_settling_index(np.array(gaps, float), 1) == expected
