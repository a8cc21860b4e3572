"""`tramlab calibrate`: the verdict's error rates, on comparisons resampled from real runs.

The pool holds one recipe twice on each draw, with two seed streams. A resampled pair takes a random
draw, assigns the streams to the sides at random, and plants a known effect in the candidate.
"""

import random
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from math import log
from statistics import fmean, median, pstdev
from typing import Annotated

from cyclopts import Parameter
from cyclopts.validators import Number

lazy from tramlab import TramlabError
lazy from tramlab_missions import suites

from ..config import Config
from ..console import log_message, log_status
from ..report.formatting import Table, format_duration
from ..statistics.sequential_test import (
    SequentialTest,
    StoppingCriteria,
    has_time_for_round,
    run_sequential_test,
    sum_wall_time,
)
from ..statistics.speedup import RunPair
from ..storage.schema import ComparisonRole, Run, RunStatus
from . import DEFAULT_MEASUREMENT, JsonFlag, MeasurementFlags, Reply, start_workers
lazy from ..execution.jobs import RunConfig
lazy from ..execution.session import BenchmarkSession, create_run_config, open_session

_NOISIEST_WORKLOAD_COUNT = 3
_SEEDS_PER_COMPARISON = 100_000  # So that live comparisons share no draw.


@dataclass(frozen=True)
class PlantedEffect:
    """A known effect in the candidate, and the range in which its confirmation rate should lie."""

    name: str  # It also seeds the resampling.
    speedups: tuple[float, ...]  # The workloads cycle through these.
    min_rate: float = 0.0
    max_rate: float = 1.0
    extra_miss_rate: float = 0.0  # As a fraction of all runs.


def list_planted_effects(small_speedup: float) -> list[PlantedEffect]:
    """Return the cases of a calibration. `small_speedup` is the gain that should be detected."""
    return [
        PlantedEffect("equal speed, different random paths", (1.0,), max_rate=0.05),
        PlantedEffect("1.2x faster on half, 1.5x slower on the rest", (1.2, 1 / 1.5), 0.0, 0.05),
        PlantedEffect("10x faster, but 4 more misses in 10", (10.0,), 0.0, 0.1, 0.4),
        PlantedEffect(f"{small_speedup:g}x faster", (small_speedup,), min_rate=0.85),
        PlantedEffect("2x faster, with the same misses", (2.0,), min_rate=0.99),
    ]


@dataclass(frozen=True, kw_only=True)
class VerdictCounts:
    """The verdicts of many comparisons with one planted effect."""

    truth: str
    comparisons: int
    confirmed: int
    rejected: int
    least: float  # The confirmation rate should lie from `least` to `most`.
    most: float
    median_s: float  # The duration of a comparison.
    speedups: list[float | None]

    @classmethod
    def from_tests(cls, effect: PlantedEffect, tests: Sequence[SequentialTest]) -> VerdictCounts:
        """Count the decisions of the finished `tests`."""
        decisions = [test.outcome.decision for test in tests]
        return cls(
            truth=effect.name,
            comparisons=len(tests),
            confirmed=decisions.count("confirmed"),
            rejected=decisions.count("rejected"),
            least=effect.min_rate,
            most=effect.max_rate,
            median_s=median(sum_wall_time(test.runs) for test in tests),
            speedups=[test.speedup.speedup for test in tests],
        )

    @property
    def is_within_bounds(self) -> bool:
        """Whether the confirmation rate lies from `least` to `most`."""
        return self.least <= self.confirmed / self.comparisons <= self.most


@dataclass(frozen=True, kw_only=True)
class Calibration:
    """The verdict's error rates on this machine. `tramlab calibrate --json` prints this."""

    comparisons: int
    planted_speedup: float
    against_itself: VerdictCounts
    planted: VerdictCounts
    cases: list[VerdictCounts]  # On all workloads. The two above are among them.
    noisiest_workloads: list[str]
    noisiest_cases: list[VerdictCounts]  # On those alone, unless they are all.
    pairs: int  # In the pool.
    miss_rate: float
    log_sd: dict[str, float]  # By workload, of the cost ratio within a pair.
    overhead_s: float  # The mean cost of a run beyond its fit.
    live: list[VerdictCounts] = field(default_factory=list)  # Really run, not resampled.


def resample_calibration(
    runs: Sequence[Run], comparison_count: int, small_speedup: float
) -> Calibration:
    """Resample `comparison_count` comparisons of each effect from the pool `runs`."""
    pool = SequentialTest(runs, StoppingCriteria())
    strata = pool.strata
    log_sd = {name: pstdev(log(pair.ratio) for pair in pairs) for name, pairs in strata.items()}
    flexible = [name for name in strata if any(not n.classical for n in strata[name][0][0].nodes)]
    noisiest = sorted(flexible or strata, key=log_sd.__getitem__, reverse=True)
    noisiest = noisiest[:_NOISIEST_WORKLOAD_COUNT]

    def count_verdicts(workloads: Sequence[str]) -> list[VerdictCounts]:
        selected = [strata[name] for name in workloads]
        effects = list_planted_effects(small_speedup)
        return [_resample_effect(selected, effect, comparison_count) for effect in effects]

    cases = count_verdicts(list(strata))
    return Calibration(
        comparisons=comparison_count,
        planted_speedup=small_speedup,
        against_itself=cases[0],
        planted=cases[3],
        cases=cases,
        noisiest_workloads=noisiest,
        noisiest_cases=count_verdicts(noisiest) if len(noisiest) < len(strata) else [],
        pairs=len(pool.pairs),
        miss_rate=fmean(not run.hit for run in runs),
        log_sd=log_sd,
        overhead_s=fmean(map(_get_overhead, runs)),
    )


def _resample_effect(
    strata: Sequence[Sequence[RunPair]], effect: PlantedEffect, comparison_count: int
) -> VerdictCounts:
    """Run the verdict's own test `comparison_count` times, on pairs drawn from `strata`."""
    rng = random.Random(effect.name)
    planted_strata = [
        [
            (_plant_speedup(candidate, effect.speedups[index % len(effect.speedups)]), baseline)
            for pair in pairs
            for candidate, baseline in (pair, pair[::-1])
        ]
        for index, pairs in enumerate(strata)
    ]
    hit_rate = fmean(candidate.hit for pairs in planted_strata for candidate, _ in pairs)
    forced_miss_probability = effect.extra_miss_rate / hit_rate if hit_rate else 0.0

    def resample_round(seeds: range) -> list[Run]:
        runs = []
        for seed in seeds:
            for pairs in planted_strata:
                candidate, baseline = rng.choice(pairs)
                if rng.random() < forced_miss_probability:
                    candidate = _to_miss(candidate)
                runs.append(replace(candidate, seed=seed, role=ComparisonRole.CANDIDATE))
                runs.append(replace(baseline, seed=seed, role=ComparisonRole.BASELINE))
        return runs

    tests = [
        run_sequential_test(resample_round, StoppingCriteria()) for _ in range(comparison_count)
    ]
    return VerdictCounts.from_tests(effect, tests)


def _get_overhead(run: Run) -> float:
    """Return the seconds that `run` took beyond its fit and its wait for a core."""
    return (run.wall_s or 0) - (run.total_s or 0) - (run.waited_s or 0)


def _plant_speedup(run: Run, speedup: float) -> Run:
    """Return `run` with its costs divided by `speedup`. A miss is unchanged."""
    if not (run.hit and run.time_to_practical_s and run.work_to_practical and run.total_s):
        return run
    planted = replace(
        run,
        time_to_practical_s=run.time_to_practical_s / speedup,
        work_to_practical=max(round(run.work_to_practical / speedup), 1),
        wall_s=_get_overhead(run) + min(run.total_s / speedup, max(run.total_s, run.budget_s)),
    )
    return planted if planted.cost <= planted.budget else _to_miss(planted)


def _to_miss(run: Run) -> Run:
    return replace(run, status=RunStatus.MISS, time_to_practical_s=None, work_to_practical=None)


def _collect_pool(session: BenchmarkSession, recipe: RunConfig, minutes: float) -> list[Run]:
    """Run `recipe` on two seed streams, for the mission's `seeds` or else for `minutes`."""
    streams = (replace(recipe, seed_stream=1), recipe)
    sides = [run_config.with_role(role) for run_config, role in zip(streams, ComparisonRole)]
    runner, seed_count = session.runner, session.config.fixed_seed_count
    runs: list[Run] = []
    with log_status("Filling the pool") as set_status:
        for seed in range(seed_count or _SEEDS_PER_COMPARISON):
            runs += runner.run_paired(session.workloads, sides, [seed])
            for run in (r for r in runs if not r.finished and r.status is not RunStatus.DIVERGED):
                message = f"The recipe has status {run.status} on {run.workload}: {run.reason}"
                raise TramlabError(message)
            elapsed_s = sum_wall_time(runs, min(runner.pool.size, len(session.workloads)))
            set_status(f"{len(runs) // len(sides)} pairs in {elapsed_s:.0f} s")
            if not seed_count and not has_time_for_round(elapsed_s, seed + 1, minutes):
                break
    return runs


def _run_live_comparisons(
    session: BenchmarkSession, recipe: RunConfig, comparison_count: int, small_speedup: float
) -> list[VerdictCounts]:
    """Run whole comparisons, cycling through the effects that a slowed baseline can plant."""
    effects = list_planted_effects(small_speedup)
    effects = [e for e in effects if len(e.speedups) == 1 and not e.extra_miss_rate]
    counts = []
    for index, effect in enumerate(effects[:comparison_count]):
        tests = [
            session.runner.run_comparison(
                session.workloads,
                replace(recipe, seed_stream=1),
                replace(recipe, slowdown=effect.speedups[0]),
                StoppingCriteria(),
                f"Live comparison {number}, {effect.name}",
                first_seed=number * _SEEDS_PER_COMPARISON,
            )
            for number in range(index + 1, comparison_count + 1, len(effects))
        ]
        counts.append(VerdictCounts.from_tests(effect, tests))
    return counts


def _tabulate_counts(title: str, cases: Sequence[VerdictCounts]) -> Table:
    records = [
        {
            "the truth": case.truth,
            "confirmed": f"{case.confirmed} of {case.comparisons}",
            "goal": f"at least {case.least:.0%}" if case.least else f"at most {case.most:.0%}",
            "met": "yes" if case.is_within_bounds else "no",
            "rejected": str(case.rejected),
            "median time": format_duration(case.median_s),
        }
        for case in cases
    ]
    return Table.from_records(title, records)


def main(
    recipe: str | None = None,
    /,
    *,
    comparisons: Annotated[int, Parameter(validator=Number(gte=1, lte=1000))] = 200,
    planted: Annotated[float, Parameter(validator=Number(gt=1, lte=10))] = 1.25,
    minutes: Annotated[float, Parameter(validator=Number(gt=0, lte=10_000))] = 6,
    seeds: int | None = None,
    live: Annotated[int, Parameter(validator=Number(gte=0, lte=1000))] = 0,
    flags: MeasurementFlags = DEFAULT_MEASUREMENT,
    json: JsonFlag = False,
) -> Reply:
    """Measure how often verdicts on this machine are wrong, on runs with a planted effect.

    Parameters
    ----------
    recipe
        It runs twice on each draw, with other weights and batches. By default, the tuned Adam.
    comparisons
        How many are resampled for each effect.
    planted
        The small speedup that should be detected.
    minutes
        How long the pool of real runs is filled.
    seeds
        Instead of that, a fixed number of draws.
    live
        Also run this many whole comparisons, as a check on the resampling.
    """
    if live and flags.metric == "work":
        raise TramlabError(f"--live {live} plants its gains in time. Leave out --metric work.")
    with start_workers({"workers": flags.workers, "cluster": flags.cluster}) as pool:
        recipe = recipe or suites.BASELINE
        arguments = {"seeds": seeds, "comparisons": comparisons, "planted": planted}
        arguments |= {"minutes": minutes, **vars(flags)}
        config = Config.from_arguments(
            "calibrate", [recipe], arguments, baseline=recipe, minutes=None
        )
        run_config = create_run_config(config, recipe)
        with open_session("calibrate", config, pool, [run_config]) as session:
            runs = _collect_pool(session, run_config, minutes)
            live_cases = _run_live_comparisons(session, run_config, live, planted)
    log_message("Resampling")
    result = replace(resample_calibration(runs, comparisons, planted), live=live_cases)
    noisiest = ", ".join(result.noisiest_workloads)
    groups = {
        "Resampled, on all workloads": result.cases,
        f"Resampled, on the noisiest alone: {noisiest}": result.noisiest_cases,
        "Run live": result.live,
    }
    pool_note = (
        f"The pool has {result.pairs} pairs, and {result.miss_rate:.1%} of its runs missed. "
        f"A run cost {result.overhead_s:.3f} s beyond its fit."
    )
    tables = [_tabulate_counts(title, cases) for title, cases in groups.items() if cases]
    return Reply(result, [*tables, pool_note])
