"""The suites' workloads on real data. Their DAGs are test fixtures, not causal claims."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pandas as pd

from tramlab import CS, LS, I, Spec

from ..workload import make_ordinal_node, make_real_node
from .base import RealWorkload

_GRADE_NODES = frozendict(
    cut=make_ordinal_node(5), color=make_ordinal_node(7), clarity=make_ordinal_node(8)
)
_DESTINATION_COUNT = 55


@dataclass(frozen=True, kw_only=True)
class _WeatherWorkload(RealWorkload):
    """Base class of the workloads on the weather data."""

    file_name: ClassVar[str] = "weather.parquet"
    source: ClassVar[str] = "New York weather"
    licence: ClassVar[str] = "CC0"


@dataclass(frozen=True, kw_only=True)
class _DiamondsWorkload(RealWorkload):
    """Base class of the workloads on the diamonds data."""

    file_name: ClassVar[str] = "diamonds.parquet"
    source: ClassVar[str] = "diamonds"
    licence: ClassVar[str] = "MIT"


@dataclass(frozen=True, kw_only=True)
class _FlightsWorkload(RealWorkload):
    """Base class of the workloads on the flights data."""

    file_name: ClassVar[str] = "flights.parquet"
    source: ClassVar[str] = "New York flights"
    licence: ClassVar[str] = "CC0"


@dataclass(frozen=True, kw_only=True)
class WeatherTemperature(_WeatherWorkload):
    """The temperature, from one network each for the day, the hour and the dew point."""

    name: ClassVar[str] = "weather-temperature"
    difficulty: ClassVar[str] = "three added networks, and seasons with detail at every scale"

    rows: int = 8000

    def spec(self) -> Spec:
        parents = "day", "hour", "dew_point"
        temperature = make_real_node(terms=[I(name) for name in parents], ci_hidden=(12, 12))
        return {name: make_real_node() for name in parents} | {"temperature": temperature}


@dataclass(frozen=True, kw_only=True)
class WeatherDew(_WeatherWorkload):
    """The dew point, from the temperature and the relative humidity in steps of 4%.

    The exact humidity would determine it, and the NLL would decrease without bound.
    """

    name: ClassVar[str] = "weather-dew"
    difficulty: ClassVar[str] = "little noise, so the density must grow sharp"
    humidity_step: ClassVar[int] = 4

    rows: int = 8000

    def table(self) -> pd.DataFrame:
        table = super().table()
        steps = (table["humidity"] / self.humidity_step).round()
        return table.assign(humidity=steps * self.humidity_step)

    def spec(self) -> Spec:
        return {
            "temperature": make_real_node(),
            "humidity": make_real_node(),
            "dew_point": make_real_node(terms=[I("temperature", "humidity")], ci_hidden=(16, 16)),
        }


@dataclass(frozen=True, kw_only=True)
class DiamondsPrice(_DiamondsWorkload):
    """A diamond's price, from its weight and its grades."""

    name: ClassVar[str] = "diamonds-price"
    difficulty: ClassVar[str] = "prices jump at round weights, and the grades interact"

    rows: int = 12_000

    def spec(self) -> Spec:
        terms = I("carat", "color", "clarity"), LS("cut")
        return {
            "carat": make_real_node(),
            **_GRADE_NODES,
            "log_price": make_real_node(terms=terms, ci_hidden=(16, 16)),
        }


@dataclass(frozen=True, kw_only=True)
class DiamondsTiers(_DiamondsWorkload):
    """A diamond's price decile, from one shift for its weight and one for two grades."""

    name: ClassVar[str] = "diamonds-tiers"
    difficulty: ClassVar[str] = "a steep curve, which the cutpoints must keep up with"
    level_count: ClassVar[int] = 10

    rows: int = 10_000

    def table(self) -> pd.DataFrame:
        table = super().table()
        return table.assign(price=pd.qcut(table["log_price"], self.level_count, labels=False))

    def spec(self) -> Spec:
        terms = CS("carat"), CS("color", "clarity"), LS("cut")
        price = make_ordinal_node(self.level_count, terms=terms, cs_hidden=(16, 16))
        return {"carat": make_real_node(), **_GRADE_NODES, "price": price}


@dataclass(frozen=True, kw_only=True)
class DiamondsLevels(_DiamondsWorkload):
    """A diamond's price percentile, from its grades and the logarithm of its weight."""

    name: ClassVar[str] = "diamonds-levels"
    difficulty: ClassVar[str] = "99 cutpoints that must spread far, in step with the weights"
    test_rows: ClassVar[int] = 0
    level_count: ClassVar[int] = 100

    rows: int = 5000

    def table(self) -> pd.DataFrame:
        table = super().table()
        percentile = pd.qcut(table["log_price"], self.level_count, labels=False)
        return table.assign(price=percentile, log_carat=np.log(table["carat"]))

    def spec(self) -> Spec:
        return {
            "log_carat": make_real_node(),
            **_GRADE_NODES,
            "price": make_ordinal_node(self.level_count, terms=[LS("log_carat", *_GRADE_NODES)]),
        }


@dataclass(frozen=True, kw_only=True)
class FlightsTime(_FlightsWorkload):
    """A flight's time in the air, from its destination's location and the day of the year."""

    name: ClassVar[str] = "flights-time"
    difficulty: ClassVar[str] = "many rows, and a spread that narrows with the distance"

    rows: int = 300_000

    def spec(self) -> Spec:
        parents = "distance", "longitude", "day"
        air_time = make_real_node(terms=[I(*parents)], ci_hidden=(16, 16))
        return {name: make_real_node() for name in parents} | {"log_air_time": air_time}


@dataclass(frozen=True, kw_only=True)
class FlightsRoutes(_FlightsWorkload):
    """A flight's time in the air, with a weight for each destination."""

    name: ClassVar[str] = "flights-routes"
    difficulty: ClassVar[str] = "a parent with 55 levels, some rare, that explains nearly all"
    test_rows: ClassVar[int] = 0

    rows: int = 10_000

    def spec(self) -> Spec:
        return {
            "destination": make_ordinal_node(_DESTINATION_COUNT),
            "day": make_real_node(),
            "log_air_time": make_real_node(terms=[LS("destination", "day")]),
        }
