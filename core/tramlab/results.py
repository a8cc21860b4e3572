"""The statuses, work counters and results of a fit."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from enum import StrEnum

import pandas as pd


class Status(StrEnum):
    """The state of a node's fit. Steppers return the first five; the loop sets the others."""

    RUNNING = "running"
    CONVERGED = "converged"
    STALLED = "stalled"
    DIVERGED = "diverged"
    NO_FINITE_OPTIMUM = "no_finite_optimum"
    UNIDENTIFIED = "unidentified"
    RESTORED = "restored"
    FROZEN = "frozen"
    MAX_EPOCHS = "max_epochs"
    STOPPED = "stopped"


BACKWARD_COST = 2  # In forward passes: gradients of each layer's weights and of its inputs.


@dataclass
class Work:
    """Counts of rows processed by a node's model. Unlike time, they are machine-independent.

    Attributes
    ----------
    forward_rows
        Training rows in forward passes.
    backward_rows
        Training rows in backward passes, each of which costs two forward passes.
    curvature_rows
        Rows in curvature computations, weighted by their cost in forward passes.
    validation_rows
        Rows in forward passes for validation.
    declared_rows
        A plugin's own computation, in forward passes of one row.
    """

    forward_rows: int = 0
    backward_rows: int = 0
    curvature_rows: int = 0
    validation_rows: int = 0
    declared_rows: int = 0

    @property
    def total(self) -> int:
        """The total work, in forward passes of one row."""
        forward = self.forward_rows + self.validation_rows
        backward = BACKWARD_COST * self.backward_rows
        return forward + backward + self.curvature_rows + self.declared_rows

    def declare(self, rows: int, passes: float = 1.0) -> None:
        """Add a plugin's own computation to `declared_rows`.

        Parameters
        ----------
        rows
            The number of rows processed.
        passes
            The cost per row, in forward passes.

        Raises
        ------
        ValueError
            If `rows * passes` is negative or not finite.
        """
        if not 0 <= rows * passes < math.inf:
            raise ValueError(f"rows * passes must be finite and 0 or more, got {rows=}, {passes=}.")
        self.declared_rows += math.ceil(rows * passes)

    def add(self, other: Work) -> None:
        """Add the counters of `other` to this object, in place.

        Parameters
        ----------
        other
            The counters to add.
        """
        for name, count in vars(other).items():
            setattr(self, name, getattr(self, name) + count)


@dataclass(frozen=True)
class NodeResult:
    """The result of one node's fit.

    Attributes
    ----------
    status
        Why the fit ended.
    nll
        The mean NLL of the returned weights on all training rows.
    steps
        The number of updates, over all stages.
    epochs
        The number of epochs, over all stages.
    seconds
        The time spent on this node. Nodes in one stack share its time equally.
    finished_s
        The seconds from the start of the fit until this node finished.
    work
        The work counters.
    reason
        Why the result is unreliable, or empty.
    support
        A continuous node's support, in the form of `support=`. None for a node with levels.
    support_note
        A description of the support's bounds, point masses and warp.
    """

    status: Status
    nll: float
    steps: int
    epochs: int
    seconds: float
    finished_s: float
    work: Work
    reason: str = ""
    support: str | tuple[float | None, float | None] | None = None
    support_note: str = ""


@dataclass(frozen=True, repr=False)
class FitResult(Mapping[str, NodeResult]):
    """A mapping from the name of each fitted node to its `NodeResult`.

    Attributes
    ----------
    nodes
        The results by name.
    seconds
        The wall-clock time of the whole fit.
    """

    nodes: dict[str, NodeResult]
    seconds: float

    def __getitem__(self, name: str) -> NodeResult:
        return self.nodes[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.nodes)

    def __len__(self) -> int:
        return len(self.nodes)

    @property
    def nll(self) -> float:
        """The sum of the nodes' mean NLLs on the training rows."""
        return sum(node.nll for node in self.values())

    @property
    def converged(self) -> bool:
        """Whether every node converged."""
        return all(node.status is Status.CONVERGED for node in self.values())

    def to_frame(self) -> pd.DataFrame:
        """Return the results as a table.

        Returns
        -------
        Indexed by node, with a column for each field of `NodeResult` except `work`.
        """
        rows = [asdict(node) | {"status": node.status.value} for node in self.values()]
        return pd.DataFrame(rows, index=pd.Index(self.nodes, name="node")).drop(columns="work")

    def __repr__(self) -> str:
        frame = self.to_frame().fillna({"support": ""})
        return frame.loc[:, frame.ne("").any()].to_string()
