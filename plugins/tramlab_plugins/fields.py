"""Annotated field types that several optimizers share, with their bounds and search spaces."""

from typing import Annotated

from annotated_types import Ge, Gt, Le, Lt

from tramlab import Choice, LogUniform

# Final fraction of the steps over which the returned weights are averaged.
type AverageFraction = Annotated[float, Ge(0), Le(1), Choice(0.0, 0.1, 0.3)]
# Decay rate of an exponential moving average: the weight of its previous value.
type DecayRate = Annotated[float, Ge(0), Lt(1)]
# Number of passes over the training rows.
type EpochCount = Annotated[int, Gt(0), LogUniform(10, 500)]
