"""Non-Gaussian columns as monotone functions of a latent, so that the true weight is known."""

import numpy as np
import pandas as pd

from tramlab import CausalFlowDAG, ContinuousNode

WEIGHT = 1.3
SHAPES = {
    "counts": lambda z: np.floor(np.exp(z / 3 + 0.25)),
    "floor of 5%": lambda z: np.maximum(z + 3.65, 0),
    "floor of 35%": lambda z: np.maximum(z + 0.82, 0),
    "floor of 60%": lambda z: np.maximum(z - 0.55, 0),
    "ceiling": lambda z: np.minimum(97.5 + 8 * z, 100),
    "cost": lambda z: np.where(z > 0.5, 200 * np.exp(z), 0.0),
    "share": lambda z: 1 / (1 + np.exp(-z)),
}
EXTRA_SHAPES = {
    "plain": lambda z: z,
    "skewed": np.exp,
    "mildly skewed": lambda z: np.exp(z / 4),
    "negative": lambda z: -np.exp(-z),
    "skewed, far from zero": lambda z: 1.7e9 + np.exp(z),
    "skewed, of both signs": lambda z: np.exp(z) - 1,
    "heavy tails": np.sinh,
    "large counts": lambda z: np.floor(1000 * np.exp(z / 2)),
    "rare events": lambda z: np.floor(np.maximum(z - 1.5, 0) / 1.5),
    "scores": lambda z: np.rint(4 + z).clip(1, 7),
    "coarse": lambda z: np.rint(z / 2) / 2,
    "interior point mass": lambda z: z - z.clip(-1, 1),
    "floor and ceiling": lambda z: (z / 5 + 0.5).clip(0, 1),
    "mostly zero": lambda z: np.maximum(z - 4, 0),
}


def simulate_shape(shape, row_count, seed):
    """Return `row_count` rows of a normal `x` and a `y` that has the named `shape`."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=row_count)
    y = (SHAPES | EXTRA_SHAPES)[shape](WEIGHT * x + rng.logistic(size=row_count))
    return pd.DataFrame({"x": x, "y": y})


def make_flow(edge="ls", **options):
    """Return an unfitted flow `x -> y` with `edge`, and `options` for the node `y`."""
    return CausalFlowDAG({"x": ContinuousNode(), "y": ContinuousNode({"x": edge}, **options)})
