"""For random columns and terms, a fit either rejects the data or gives consistent queries."""

import os
import warnings

import numpy as np
import pandas as pd
import pytest

from shapes import EXTRA_SHAPES, SHAPES
from tramlab import (
    CS,
    LS,
    CausalFlowDAG,
    ContinuousNode,
    FitWarning,
    I,
    NominalNode,
    OrdinalNode,
    TramlabError,
)

CASE_COUNT = int(os.environ.get("TRAMLAB_PROPERTY_CASES", 60))
REGRESSION_SEEDS = (396, 578)  # A parent near 1.7e9 must round-trip to the last digit.
COLUMN_SHAPES = [
    *SHAPES.values(),
    *EXTRA_SHAPES.values(),
    lambda z: (z > 0) * 2.5,
    lambda z: np.where(z == z.max(), 1e6, z),
    lambda z: 1e-9 * np.exp(z),
    lambda z: np.floor(np.exp(z).clip(max=1e6)) * 100,
]
SMALL = {"ci_hidden": (4, 4), "cs_hidden": (6,)}


def make_random_terms(rng, parents):
    terms = []
    while parents:
        count = rng.integers(1, 3)
        terms.append((I, CS, LS)[rng.integers(3)](*parents[:count]))
        parents = parents[count:]
    return terms


def make_random_case(rng):
    row_count = rng.choice([12, 60, 400])
    spec, columns, latent = {}, {}, 0
    for name in "abcd":
        parents = [parent for parent in spec if rng.random() < 0.7]
        latent = 0.6 * latent + rng.logistic(size=row_count)
        kind = rng.random()
        if kind < 0.75:
            transform = rng.choice(["bernstein", "bernstein", "spline", "affine"])
            terms = make_random_terms(rng, parents)
            spec[name] = ContinuousNode(transform=str(transform), terms=terms, **SMALL)
            columns[name] = COLUMN_SHAPES[rng.integers(len(COLUMN_SHAPES))](latent)
            continue
        columns[name] = np.searchsorted([-1, 1], latent)
        ordinal = OrdinalNode(3, terms=make_random_terms(rng, parents), **SMALL)
        spec[name] = ordinal if kind < 0.9 else NominalNode(3, parents)
    return spec, pd.DataFrame(columns)


@pytest.mark.parametrize("seed", [*range(CASE_COUNT), *REGRESSION_SEEDS])
def test_queries_are_consistent_for_random_model(seed):
    spec, data = make_random_case(np.random.default_rng(seed))
    flow = CausalFlowDAG(spec, seed)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        warnings.simplefilter("ignore", FitWarning)
        try:
            result = flow.fit(data, epochs=40)
        except TramlabError as error:
            assert "constant" in str(error)
            assert (data.nunique() == 1).any()
            return
        samples = flow.sample(2000, seed=0)
        assert np.isfinite(samples).all().all()
        assert np.isfinite(result.nll)
        reconstructed = flow.sample(u=flow.abduct(data, seed=0))
        assert flow.log_prob(data).isfinite().all()
    for name, node in spec.items():
        support = result[name].support
        if node.labels:
            np.testing.assert_allclose(flow.pmf(data, name).sum(1), 1, atol=1e-5)
        elif support == "count":
            assert (samples[name] >= 0).all()
            assert (samples[name] % 1 == 0).all()
        elif support != "real":
            low, high = support
            assert (samples[name] == samples[name].clip(low, high)).all()
        is_discrete = node.labels or support == "count"
        tolerance = 0 if is_discrete else 1e-4 * data[name].std()
        np.testing.assert_allclose(reconstructed[name], data[name], atol=tolerance, rtol=0)
