"""The two benchmark suites, and the baseline recipe that optimizers are compared with.

`VERSION` covers the workloads, their rows, `frozen.json` and `BASELINE`. A change to any of them
makes results incomparable, and needs a new version.
"""

from . import real, simulated
from .base import SuiteWorkload
from .frozen import FrozenMeasurements, FrozenValidation

__all__ = [
    "BASELINE",
    "SUITES",
    "VERSION",
    "WORKLOADS",
    "FrozenMeasurements",
    "FrozenValidation",
    "SuiteWorkload",
]

VERSION = 1

BASELINE = (
    "adam(lr=0.055, batch_size=380, beta1=0.955, beta2=0.98, average=0.07, "
    "schedule=onecycle(warmup=0.002), epochs=400, freeze_patience=18, min_delta=0.005)"
)

_STANDARD = (
    simulated.Friedman,
    simulated.Waves,
    simulated.Fork,
    simulated.Chain,
    simulated.Collinear,
    real.WeatherTemperature,
    real.WeatherDew,
    real.DiamondsPrice,
    real.DiamondsTiers,
    real.DiamondsLevels,
)
_HELD_OUT = (simulated.Saddle, simulated.Horn, real.FlightsTime, real.FlightsRoutes)

WORKLOADS: frozendict[str, type[SuiteWorkload]] = frozendict(
    {workload.name: workload for workload in (*_STANDARD, *_HELD_OUT)}
)
SUITES: frozendict[str, tuple[str, ...]] = frozendict(
    {
        "standard": tuple(workload.name for workload in _STANDARD),
        "held-out": tuple(workload.name for workload in _HELD_OUT),
    }
)
