"""Measures the default fit's causal errors on random simulated problems with a known truth.

    python results/causal_accuracy.py SEED [PROBLEM_COUNT] [NODE_OPTIONS_JSON] > causal.json

Put another revision's packages on PYTHONPATH to measure that one. Defaults were chosen on seed 1,
and seed 2 is held out.
"""

import json
import sys
import time
import warnings
from dataclasses import dataclass
from itertools import cycle

import numpy as np
import pandas as pd
import torch
from scipy.special import expit, logit, softmax
from scipy.stats import norm, poisson

from tramlab import CS, LS, CausalFlowDAG, ContinuousNode, I, NominalNode, OrdinalNode

REPLICATE_COUNT = 20
TRUTH_ROWS, SAMPLE_ROWS = 200_000, 20_000
GRID_ROWS, GRID_QUANTILES = 100, 60  # For the conditional effects.

# The cycle lengths are coprime, so that all combinations occur.
ROW_COUNTS = (200, 500, 1000, 2000, 5000)
OUTCOMES = ("real", "positive", "count", "zero-inflated", "ordinal", "binary", "nominal")
EDGES = ("ls", "cs", "ci", "cs+ls", "joint", "ci", "ci+ls", "ci")
TRANSFORMS = ("bernstein",) * 7 + ("spline", "bernstein")
ORDINAL_CUTPOINTS = {"ordinal": [-2, -0.5, 0.7, 2], "binary": [0.3]}

NUMERIC_SAMPLERS = (
    lambda rng, row_count: rng.normal(size=row_count),
    lambda rng, row_count: rng.uniform(-1.7, 1.7, row_count),
    lambda rng, row_count: rng.lognormal(0, 0.6, row_count) - 1.2,
    lambda rng, row_count: rng.standard_t(5, row_count) * 0.8,
)
CURVES = (
    lambda x: np.sin(1.5 * x) * 1.3,
    lambda x: np.sqrt(1 + 4 * x**2) - 2,
    lambda x: np.tanh(3 * x),
    lambda x: np.logaddexp(0, 3 * x) / 2 - 0.7,
    lambda x: x,
)


@dataclass
class Covariate:
    """A root with its contributions to the outcome's latent and to the treatment's."""

    sampler_index: int
    level_effects: np.ndarray | None
    curve_index: int
    outcome_weight: float
    treatment_weight: float

    def draw_values(self, rng, row_count):
        if self.level_effects is None:
            return NUMERIC_SAMPLERS[self.sampler_index](rng, row_count)
        return rng.permutation(row_count) % len(self.level_effects)

    def compute_effect(self, values):
        if self.level_effects is None:
            return CURVES[self.curve_index](values)
        return self.level_effects[values]

    def make_node(self):
        if self.level_effects is None:
            return ContinuousNode()
        level_count = len(self.level_effects)
        return OrdinalNode(2) if level_count == 2 else NominalNode(level_count)


class SimulatedProblem:
    """A treatment `t`, its covariates and an outcome `y`, whose truth the edges can express."""

    def __init__(self, rng, row_count, outcome, edges, transform):
        self.row_count, self.outcome, self.transform = row_count, outcome, transform
        self.edges = "ci" if outcome == "nominal" else edges
        self.is_confounded = bool(rng.random() < 0.65)
        self.is_dose = bool(rng.random() < 0.25)
        self.effect = rng.choice([-1, 1]) * rng.uniform(0.5, 1.5)
        is_heterogeneous = self.edges in ("ci", "joint") and rng.random() < 0.7
        self.interaction = is_heterogeneous * rng.uniform(0.4, 1)
        self.log_scale_slope = (self.edges == "ci") * rng.choice([0, 0.25])
        self.covariates = {
            f"x{index}": self._draw_covariate(rng, is_first=index == 0)
            for index in range(rng.integers(2, 7))
        }

    def _draw_covariate(self, rng, is_first):
        level_count = 0 if is_first else rng.choice([0, 0, 0, 2, 4, self.row_count // 25])
        weight = rng.uniform(0.4, 1.2) * (is_first or rng.random() < 0.7)
        return Covariate(
            sampler_index=rng.integers(len(NUMERIC_SAMPLERS)),
            level_effects=rng.normal(size=level_count) if level_count else None,
            curve_index=-1 if self.edges == "ls" else rng.integers(len(CURVES)),
            outcome_weight=weight,
            treatment_weight=self.is_confounded * weight * rng.uniform(0.3, 1),
        )

    def draw_covariates(self, rng, row_count):
        return {name: root.draw_values(rng, row_count) for name, root in self.covariates.items()}

    def _sum_effects(self, columns, weight_name):
        return sum(
            getattr(root, weight_name) * root.compute_effect(columns[name])
            for name, root in self.covariates.items()
        )

    def compute_outcome(self, columns, treatment, quantiles):
        """Return `y` for the covariates in `columns`, at the `quantiles` of its noise."""
        modifier = np.tanh(columns["x0"])
        location = self._sum_effects(columns, "outcome_weight")
        treated = treatment * (self.effect + self.interaction * modifier)
        if self.outcome == "nominal":
            logits = np.stack((0 * location, treated + location / 2, -location))
            return (softmax(logits, 0).cumsum(0)[:-1] < quantiles).sum(0)
        latent = location + treated + logit(quantiles) * np.exp(self.log_scale_slope * modifier)
        match self.outcome:
            case "real":
                return 50 + 4 * latent
            case "positive":
                return np.exp(2 + latent / 4)
            case "count":
                return poisson.ppf(norm.cdf(latent / 2.5).clip(1e-9, 1 - 1e-9), 4)
            case "zero-inflated":
                return np.where(latent > -0.5, 100 * np.expm1((latent + 0.5) / 4), 0)
        return np.searchsorted(ORDINAL_CUTPOINTS[self.outcome], latent)

    def draw_table(self, rng):
        columns = self.draw_covariates(rng, self.row_count)
        propensity = self._sum_effects(columns, "treatment_weight")
        if self.is_dose:
            treatment = 0.5 + propensity / 2 + rng.normal(size=self.row_count)
        else:
            treatment = (rng.random(self.row_count) < expit(propensity)).astype(int)
        outcome = self.compute_outcome(columns, treatment, rng.random(self.row_count))
        return pd.DataFrame(columns | {"t": treatment, "y": outcome})

    def to_response(self, values):
        """Return `values` as floats, or for a nominal outcome the indicator of level 1."""
        return np.asarray(values == 1 if self.outcome == "nominal" else values, float)

    def make_spec(self, options):
        first, *others = names = list(self.covariates)
        terms = {
            "ls": [LS(*names, "t")],
            "cs": [*map(CS, names), CS("t")],
            "ci": [I(*names, "t")],
            "cs+ls": [*map(CS, names), LS("t")],
            "ci+ls": [I(*names), LS("t")],
            "joint": [CS(first, "t"), *map(CS, others)],
        }[self.edges]
        if self.outcome == "nominal":
            node = NominalNode(3, terms=terms, **options)
        elif cutpoints := ORDINAL_CUTPOINTS.get(self.outcome):
            node = OrdinalNode(len(cutpoints) + 1, terms=terms, **options)
        else:
            node = ContinuousNode(terms=terms, transform=self.transform, **options)
        roots = {name: root.make_node() for name, root in self.covariates.items()}
        return roots | {"t": ContinuousNode() if self.is_dose else OrdinalNode(2), "y": node}


def generate_problems(seed, problem_count):
    rng = np.random.default_rng(seed)
    settings = zip(*map(cycle, (ROW_COUNTS, OUTCOMES, EDGES, TRANSFORMS)))
    for _ in range(rng.integers(1000)):
        next(settings)
    return [SimulatedProblem(rng, *next(settings)) for _ in range(problem_count)]


def measure_problem(problem, seed, options):
    """Return the errors of the average and the conditional effect of `t` from 0 to 1."""
    rng = np.random.default_rng(seed)
    population, quantiles = problem.draw_covariates(rng, TRUTH_ROWS), rng.random(TRUTH_ROWS)
    control, treated = (
        problem.to_response(problem.compute_outcome(population, t, quantiles)) for t in (0, 1)
    )
    truth, outcome_sd = (treated - control).mean(), np.r_[control, treated].std()
    grid = {name: values[:GRID_ROWS].repeat(GRID_QUANTILES) for name, values in population.items()}
    grid_quantiles = np.tile((np.arange(GRID_QUANTILES) + 0.5) / GRID_QUANTILES, GRID_ROWS)
    latents = pd.DataFrame(dict.fromkeys([*grid, "t"], 0.0) | {"y": logit(grid_quantiles)})
    latents.attrs["latents"] = True

    def compute_conditional_effects(generate_outcome):
        control, treated = (problem.to_response(generate_outcome(t)) for t in (0, 1))
        return (treated - control).reshape(GRID_ROWS, -1).mean(1)

    errors, conditional_errors, cpu_times = [], [], []
    for replicate in range(REPLICATE_COUNT):
        table, flow = problem.draw_table(rng), CausalFlowDAG(problem.make_spec(options), replicate)
        start_time = time.process_time()
        flow.fit(table, seed=replicate)
        cpu_times.append(time.process_time() - start_time)
        control, treated = (flow.sample(SAMPLE_ROWS, do={"t": t}, seed=0).y for t in (0, 1))
        errors.append((problem.to_response(treated) - problem.to_response(control)).mean() - truth)
        # A numeric covariate of a new row can lie too far from the training rows for `do`.
        clipped = {name: v.clip(table[name].min(), table[name].max()) for name, v in grid.items()}
        effects = compute_conditional_effects(
            lambda t, flow=flow, clipped=clipped: flow.sample(u=latents, do=clipped | {"t": t}).y
        )
        true_effects = compute_conditional_effects(
            lambda t, clipped=clipped: problem.compute_outcome(clipped, t, grid_quantiles)
        )
        conditional_errors.append(np.sqrt(np.mean((effects - true_effects) ** 2)))
    bias, std_error = np.mean(errors), np.std(errors, ddof=1) / REPLICATE_COUNT**0.5
    return {
        "rows": problem.row_count,
        "outcome": problem.outcome,
        "edges": problem.edges,
        "transform": problem.transform,
        "confounded": problem.is_confounded,
        "dose": problem.is_dose,
        "truth": truth,
        "bias": bias,
        "bias_std_error": std_error,
        "is_unbiased": bool(abs(bias) <= max(0.1 * abs(truth), 2 * std_error)),
        "rmse_in_sd": np.sqrt(np.mean(np.square(errors))) / outcome_sd,
        "conditional_rmse_in_sd": np.sqrt(np.mean(np.square(conditional_errors))) / outcome_sd,
        "cpu_s": np.median(cpu_times),
    }


def measure_accuracy(seed, problem_count=42, options_json="{}"):
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    problems = generate_problems(int(seed), int(problem_count))
    rows = [
        measure_problem(problem, (int(seed), index), json.loads(options_json))
        for index, problem in enumerate(problems)
    ]
    frame = pd.DataFrame(rows)
    return {
        "unbiased_fraction": frame.is_unbiased.mean(),
        "pooled_rmse_in_sd": np.sqrt(np.square(frame.rmse_in_sd).mean()),
        "pooled_conditional_rmse_in_sd": np.sqrt(np.square(frame.conditional_rmse_in_sd).mean()),
        "geometric_mean_cpu_s": np.exp(np.log(frame.cpu_s).mean()),
        "problems": rows,
    }


if __name__ == "__main__":
    print(json.dumps(measure_accuracy(*sys.argv[1:]), indent=1))
