"""The speedup of one recipe over another, from paired runs. Every interval is computed here."""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from operator import attrgetter
from statistics import fmean
from typing import Literal, NamedTuple

lazy from scipy.special import stdtrit

from ..config import Metric
from ..storage.schema import Run, RunStatus
from .runs import compute_geometric_mean

ALPHA = 0.05
_MAX_LOG = 700  # Above this, exp overflows.
# The precision of the mixture's prior, in pairs. A larger one gives a slightly narrower interval
# after hundreds of pairs, and a much wider one after ten.
_PRIOR_PAIRS = 3

# A miss is censored at its budget, which makes a speedup a bound. An estimate has "".
type Bound = Literal["", "at least", "at most", "unknown"]


class RunPair(NamedTuple):
    """A candidate's run, and the baseline's run on the same workload and seed."""

    candidate: Run
    baseline: Run

    @property
    def ratio(self) -> float:
        """The baseline's cost over the candidate's, in their metric, with a miss at its budget."""
        return self.baseline.cost / self.candidate.cost

    def get_hit_ratio(self, metric: Metric) -> float | None:
        """Return the ratio of the costs in `metric`, or None unless both runs hit."""
        candidate_cost, baseline_cost = (run.get_cost_to_practical(metric) for run in self)
        return baseline_cost / candidate_cost if candidate_cost and baseline_cost else None


@dataclass(frozen=True, kw_only=True)
class Speedup:
    """A geometric mean of cost ratios, and its confidence interval from `low` to `high`."""

    speedup: float | None = None
    low: float | None = None
    high: float | None = None
    bound: Bound = "unknown"


@dataclass(frozen=True, kw_only=True)
class FactoredSpeedup(Speedup):
    """A speedup with its two factors, over the pairs in which both sides hit."""

    fewer_steps: float | None = None
    cheaper_steps: float | None = None


@dataclass(frozen=True)
class StratifiedMean:
    """The unweighted mean of the means of several strata, with a pooled standard deviation."""

    mean: float
    standard_deviation: float  # Within the strata.
    effective_count: float  # The variance of `mean` is `standard_deviation ** 2` over this.
    degrees_of_freedom: float

    @classmethod
    def from_strata(cls, strata: Sequence[Sequence[float]]) -> StratifiedMean:
        """Estimate from the values in each of `strata`, none of which may be empty."""
        means = [fmean(stratum) for stratum in strata]
        squares = sum((x - mean) ** 2 for stratum, mean in zip(strata, means) for x in stratum)
        degrees = sum(map(len, strata)) - len(strata)
        return cls(
            mean=fmean(means),
            standard_deviation=math.sqrt(squares / degrees) if degrees else math.inf,
            effective_count=len(strata) ** 2 / sum(1 / len(stratum) for stratum in strata),
            degrees_of_freedom=degrees,
        )

    @classmethod
    def from_ratios(cls, strata: Sequence[Sequence[float]]) -> StratifiedMean | None:
        """Estimate the mean log of the ratios in `strata`. Return None if a stratum is empty."""
        if not strata or not all(strata):
            return None
        return cls.from_strata([list(map(math.log, ratios)) for ratios in strata])

    def compute_margin(self, alpha: float, is_sequential: bool = False) -> float:
        """Return the half-width of the t interval at level `alpha`, or of a confidence sequence.

        The t interval needs a sample size that was fixed in advance. The confidence sequence
        (`is_sequential`) covers the true mean at all sample sizes at once. It inverts the t-test
        with a Gaussian mixture over the effect size, in its form for linear models (Lindon, Ham,
        Tingley and Bojinov 2022). With `s = g / (g + effective_count)` for the prior precision
        `g`, and `v` degrees of freedom, the e-value against a mean is

            sqrt(s) * ((1 + t^2 / v) / (1 + s t^2 / v)) ^ ((v + 1) / 2).

        At the true mean, it ever reaches `1 / alpha` with a probability of at most `alpha`.
        """
        degrees = self.degrees_of_freedom
        if is_sequential:
            shrinkage = _PRIOR_PAIRS / (_PRIOR_PAIRS + self.effective_count)
            level = (alpha**2 * shrinkage) ** (1 / (degrees + 1))
            if level <= shrinkage:
                return math.inf
            critical_t = math.sqrt(degrees * (1 - level) / (level - shrinkage))
        else:
            critical_t = float(stdtrit(degrees, 1 - alpha / 2)) if degrees else math.inf
        return critical_t * self.standard_deviation / math.sqrt(self.effective_count)


def estimate_speedup(
    strata: Sequence[Sequence[float]],
    alpha: float = ALPHA,
    is_sequential: bool = False,
    bound: Bound = "",
) -> Speedup:
    """Return the geometric mean over `strata` of each one's geometric mean of cost ratios.

    The interval is that of `StratifiedMean.compute_margin`, and is None if it is unbounded.
    """
    estimate = StratifiedMean.from_ratios(strata)
    if estimate is None:
        return Speedup()
    mean, margin = estimate.mean, estimate.compute_margin(alpha, is_sequential)
    if not abs(mean) + margin < _MAX_LOG:
        return Speedup(speedup=math.exp(mean), bound=bound)
    low, high = math.exp(mean - margin), math.exp(mean + margin)
    return Speedup(speedup=math.exp(mean), low=low, high=high, bound=bound)


def estimate_paired_speedup(pairs: Sequence[RunPair], alpha: float = ALPHA) -> FactoredSpeedup:
    """Return the speedup to the practical target over the `pairs` of one workload."""
    total = estimate_speedup([[pair.ratio for pair in pairs]], alpha, bound=classify_bound(pairs))
    cost_ratios, step_ratios = [], []
    for pair in pairs:
        if pair.candidate.steps_to_practical and pair.baseline.steps_to_practical:
            cost_ratios.append(pair.ratio)
            step_ratios.append(pair.baseline.steps_to_practical / pair.candidate.steps_to_practical)
    if not step_ratios:
        return FactoredSpeedup(**vars(total))
    fewer_steps = compute_geometric_mean(step_ratios)
    cheaper_steps = compute_geometric_mean(cost_ratios) / fewer_steps
    return FactoredSpeedup(**vars(total), fewer_steps=fewer_steps, cheaper_steps=cheaper_steps)


def pair_runs(
    runs: Sequence[Run],
    baseline_runs: Sequence[Run],
    get_machine: Callable[[Run], Hashable] = attrgetter("hardware"),
) -> list[RunPair]:
    """Pair each of `runs` with the baseline's run of the same seed and machine.

    In merged results, a baseline run from the same directory is preferred.
    """
    by_seed = {(run.seed, get_machine(run)): run for run in baseline_runs}
    by_directory = {(run.seed, get_machine(run), run.directory_index): run for run in baseline_runs}
    pairs = []
    for run in runs:
        key = (run.seed, get_machine(run))
        baseline = by_directory.get((*key, run.directory_index)) or by_seed.get(key)
        if baseline and RunStatus.UNSUPPORTED not in (run.status, baseline.status):
            pairs.append(RunPair(run, baseline))
    return pairs


def classify_bound(pairs: Sequence[RunPair]) -> Bound:
    """Return how the misses in `pairs` bias a speedup. A few on both sides leave an estimate."""
    if sum(not (pair.candidate.hit or pair.baseline.hit) for pair in pairs) > len(pairs) / 2:
        return "unknown"
    candidate_missed = not all(pair.candidate.hit for pair in pairs)
    baseline_missed = not all(pair.baseline.hit for pair in pairs)
    if candidate_missed == baseline_missed:
        return ""
    return "at most" if candidate_missed else "at least"


def combine_bounds(bounds: Iterable[Bound]) -> Bound:
    """Return the bound of a mean of speedups that have `bounds`."""
    kinds = {bound for bound in bounds if bound}
    if len(kinds) > 1:
        return "unknown"
    return kinds.pop() if kinds else ""
