"""Base classes of the suites' workloads: fixed test rows, random draws and frozen targets."""

from dataclasses import dataclass
from functools import cache
from typing import ClassVar

import numpy as np
import pandas as pd
from numpy.random import Generator

from tramlab import TramlabError

from ..workload import DATA_DIRECTORY, Split, Workload
from .frozen import FrozenMeasurements, load_frozen_measurements

# The test rows and the draws use separate random streams.
_TEST_STREAM = 1
_DRAW_STREAM = 2

# 10% of a draw are validation rows. More than this would only add to the cost of an epoch.
_MAX_VALIDATION_ROWS = 2000


@dataclass(frozen=True, kw_only=True)
class SuiteWorkload(Workload):
    """A workload with the same test rows for every draw, and so with one set of references.

    A draw has `rows` rows, which cannot be changed. Targets and budgets that are not given take
    their frozen values.

    Attributes
    ----------
    name
        Name in missions, in commands and in `frozen.json`.
    source, licence
        Origin and licence of the data.
    difficulty
        What makes the optimization hard.
    """

    name: ClassVar[str]
    source: ClassVar[str]
    licence: ClassVar[str]
    difficulty: ClassVar[str]
    test_rows: ClassVar[int] = 3000

    def __post_init__(self) -> None:
        if self.rows != type(self).rows:
            raise TramlabError(
                f"The references and targets of {self.name} hold only for "
                f"rows={type(self).rows}, got rows={self.rows}. Leave rows out."
            )
        for field_name in ("practical", "tight", "budget_s", "budget_work"):
            if getattr(self, field_name) is None:
                object.__setattr__(self, field_name, getattr(self.frozen, field_name))

    @property
    def frozen(self) -> FrozenMeasurements:
        """The workload's references, targets and validation results from `frozen.json`."""
        return load_frozen_measurements(self.name)

    def raced(self) -> list[str]:
        """Return the names of the flexible nodes or, if there are none, of those with parents."""
        spec = self.spec()
        flexible = [name for name, node in spec.items() if not node.classical]
        return flexible or [name for name, node in spec.items() if node.parents]

    def split(self, draw: int = 0) -> Split:
        """Return training and validation rows seeded by `draw`, and the shared test rows.

        A classical node is scored on its training rows, so a classical workload has only those.
        """
        data = self._sample_rows(np.random.default_rng((_DRAW_STREAM, draw)))
        if self._is_classical():
            return Split(data, None, None)
        train_end = self.rows - min(self.rows // 10, _MAX_VALIDATION_ROWS)
        # The copy is lazy, and keeps a caller's changes out of the cache.
        test = self._get_test_rows().copy(deep=False)
        return Split(data.iloc[:train_end], data.iloc[train_end:], test)

    def _sample_rows(self, rng: Generator) -> pd.DataFrame:
        """Return `rows` rows for training and validation, sampled with `rng`."""
        raise NotImplementedError

    def _get_test_rows(self) -> pd.DataFrame:
        """Return the `test_rows` rows that all draws share. The result may be cached."""
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class SimulatedWorkload(SuiteWorkload):
    """A suite workload that simulates new rows for each draw."""

    source: ClassVar[str] = "simulated"
    licence: ClassVar[str] = "MIT"

    def compute_true_log_prob(self, data: pd.DataFrame) -> dict[str, np.ndarray]:
        """Return, by flexible node, the simulation's log-density of each row of `data`."""
        return {}

    def _sample_rows(self, rng: Generator) -> pd.DataFrame:
        """Simulate `rows` rows with `rng`."""
        return self.simulate(rng, self.rows)

    @cache  # noqa: B019  A workload is a small value, so equal ones share an entry.
    def _get_test_rows(self) -> pd.DataFrame:
        """Simulate `test_rows` rows from the fixed test stream."""
        return self.simulate(np.random.default_rng(_TEST_STREAM), self.test_rows)


@dataclass(frozen=True, kw_only=True)
class RealWorkload(SuiteWorkload):
    """A suite workload on a data set, of which fixed test rows are held out."""

    file_name: ClassVar[str]  # Of a Parquet file in `DATA_DIRECTORY`.

    def table(self) -> pd.DataFrame:
        return pd.read_parquet(DATA_DIRECTORY / self.file_name)

    def _sample_rows(self, rng: Generator) -> pd.DataFrame:
        """Sample `rows` of the rows that are not test rows, without replacement."""
        pool = self._load_shuffled_table().iloc[self.test_rows :]
        return pool.take(rng.choice(len(pool), self.rows, replace=False))

    def _get_test_rows(self) -> pd.DataFrame:
        """Return the first `test_rows` rows of the shuffled table."""
        return self._load_shuffled_table().iloc[: self.test_rows]

    @cache  # noqa: B019  A workload is a small value, so equal ones share an entry.
    def _load_shuffled_table(self) -> pd.DataFrame:
        """Return the DAG's columns of `table()`, with the rows in a fixed random order."""
        table = self.table()[list(self.spec())]
        return table.take(np.random.default_rng(_TEST_STREAM).permutation(len(table)))
