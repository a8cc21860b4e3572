"""Samplers and log-densities that several simulations share."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from numpy.random import Generator


def sigmoid(x: np.ndarray) -> np.ndarray:
    """Return the standard logistic CDF at `x`."""
    return 1 / (1 + np.exp(-x))


def sample_ordinal(rng: Generator, effect: np.ndarray, cutpoints: Sequence[float]) -> np.ndarray:
    """Sample a level per entry of `effect`: `P(level <= k) = sigmoid(cutpoints[k] - effect)`."""
    return np.searchsorted(cutpoints, effect + rng.logistic(size=len(effect)))


def sample_normal_mixture(
    rng: Generator, row_count: int, means: tuple[float, float], stds: tuple[float, float]
) -> np.ndarray:
    """Sample `row_count` values from an equal mixture of two normals with `means` and `stds`."""
    components = rng.integers(2, size=row_count)
    return rng.normal(np.take(means, components), np.take(stds, components))


def compute_normal_logpdf(values: pd.Series, mean: pd.Series, std: pd.Series | float) -> np.ndarray:
    """Return the log-density at `values` of the normal distribution with `mean` and `std`."""
    z = (values - mean) / std
    return np.asarray(-0.5 * z**2 - np.log(std) - 0.5 * np.log(2 * np.pi))


def compute_logistic_logpdf(values: pd.Series, mean: pd.Series, scale: float) -> np.ndarray:
    """Return the log-density at `values` of the logistic distribution with `mean` and `scale`."""
    z = np.asarray(values - mean) / scale
    return z - 2 * np.logaddexp(0, z) - np.log(scale)
