"""The workload base class, and its split into training, validation and test rows."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import ClassVar, NamedTuple

import numpy as np
import pandas as pd

from tramlab import CausalFlowDAG, ContinuousNode, OrdinalNode, Spec

from .queries import CausalQuery

DATA_DIRECTORY = Path(__file__).parent / "data"

# The workloads that judge optimizers fix the support, so that the model does not depend on the
# draw. They have no main effects, so that the optimizer under test fits the whole model.
make_real_node = partial(ContinuousNode, support="real", main_effects=False)
make_ordinal_node = partial(OrdinalNode, main_effects=False)


class Split(NamedTuple):
    """The rows of one draw. A DAG whose nodes are all classical has only training rows.

    Attributes
    ----------
    train
        Training rows. Classical nodes are also scored on them.
    val
        Validation rows, which the recipe may use, or None.
    test
        Test rows, or None. Flexible nodes are scored on them, and the recipe never sees them.
    """

    train: pd.DataFrame
    val: pd.DataFrame | None
    test: pd.DataFrame | None


@dataclass(frozen=True, kw_only=True)
class Workload:
    """A DAG with its data, targets and budgets.

    A subclass implements `spec`, and either `simulate` or `table`.

    Parameters
    ----------
    rows
        Number of simulated rows for training and validation together. A table ignores it.
    practical, tight
        Targets for the gap between a fit's NLL and the reference's, of which `tight` is the
        stricter. None derives a target from the noise of the references.
    budget_s
        Time limit of one fit in seconds. None derives it from the problem's size.
    budget_work
        The same limit in units of work.

    Attributes
    ----------
    test_rows
        Number of test rows that are simulated in addition to `rows`. A class variable.
    """

    test_rows: ClassVar[int] = 10_000

    rows: int = 5000
    practical: float | None = None
    tight: float | None = None
    budget_s: float | None = None
    budget_work: float | None = None

    def spec(self) -> Spec:
        """Return the DAG, as a mapping from column name to node."""
        raise NotImplementedError

    def simulate(self, rng: np.random.Generator, rows: int) -> pd.DataFrame:
        """Simulate new rows.

        Parameters
        ----------
        rng
            Random generator, which must be the only source of randomness.
        rows
            Number of rows.

        Returns
        -------
        A DataFrame with one column per node.
        """
        raise NotImplementedError

    def table(self) -> pd.DataFrame | None:
        """Return the fixed data set, or None if the workload is simulated."""
        return None

    def causal_error(self, flow: CausalFlowDAG, split: Split) -> float | None:
        """Compute the error of a causal estimate whose true value is known.

        Parameters
        ----------
        flow
            The fitted model.
        split
            The draw that it was fitted on.

        Returns
        -------
        The error, or None if the workload has no such estimate.
        """
        return None

    def evaluate_causal_queries(self, flow: CausalFlowDAG, split: Split) -> list[CausalQuery]:
        """Estimate causal quantities whose true values are known, for the report.

        Parameters
        ----------
        flow
            The fitted model.
        split
            The draw that it was fitted on.

        Returns
        -------
        The queries, with distinct names. By default, none.
        """
        return []

    def raced(self) -> list[str]:
        """Return the names of the nodes that are fitted and scored. By default, all nodes."""
        return list(self.spec())

    def split(self, draw: int = 0) -> Split:
        """Return the training, validation and test rows of one draw.

        Parameters
        ----------
        draw
            Seed of the training and validation rows. All draws have the same test rows.

        Returns
        -------
        The rows. `val` and `test` are None if all nodes are classical.
        """
        table = self.table()
        if table is None:
            return self._simulate_split(draw)
        return self._split_table(table, draw)

    def _is_classical(self) -> bool:
        """Return whether every edge of the DAG is `ls`."""
        return all(edge == "ls" for node in self.spec().values() for edge in node.parents.values())

    def _simulate_split(self, draw: int) -> Split:
        """Simulate `rows` rows with the seed `draw`, of which 10% validate a flexible DAG.

        The test rows follow those of draw 0 in its random stream.
        """
        rng = np.random.default_rng(draw)
        data = self.simulate(rng, self.rows)
        if self._is_classical():
            return Split(data, None, None)
        test = self._simulate_split(0).test if draw else self.simulate(rng, self.test_rows)
        train_end = self.rows - self.rows // 10
        return Split(data[:train_end], data[train_end:], test)

    def _split_table(self, table: pd.DataFrame, draw: int) -> Split:
        """Split `table` into 70% training, 10% validation and 20% test rows, seeded by `draw`.

        A classical DAG trains on the whole table in draw 0, and on 70% of it in other draws.
        """
        train_end = len(table) * 7 // 10
        val_end = len(table) * 8 // 10
        rng = np.random.default_rng(draw)
        if self._is_classical():
            train = table.iloc[self._permute_rows(table, rng)[:train_end]] if draw else table
            return Split(train, None, None)
        shuffled = table.iloc[self._permute_rows(table, np.random.default_rng(0))]
        pool, test = shuffled.iloc[:val_end], shuffled.iloc[val_end:]
        if draw:
            pool = pool.iloc[self._permute_rows(pool, rng)]
        return Split(pool.iloc[:train_end], pool.iloc[train_end:], test)

    def _permute_rows(self, table: pd.DataFrame, rng: np.random.Generator) -> np.ndarray:
        """Return a random permutation of `table`'s row indices, with required training rows first.

        Those are one row per level, and the minimum, the maximum and one non-integer value of each
        column whose support is inferred.
        """
        order = rng.permutation(len(table))
        is_required = np.zeros(len(table), bool)
        for name, node in self.spec().items():
            column = table[name].iloc[order]
            if node.labels:
                is_required |= ~column.duplicated().to_numpy()
            elif isinstance(node, ContinuousNode) and node.support == "auto":
                values = column.to_numpy(float)
                is_fractional = values != np.rint(values)
                is_required[[values.argmin(), values.argmax(), is_fractional.argmax()]] = True
        return np.concatenate((order[is_required], order[~is_required]))
