"""The schema of a research mission file."""

from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from tramlab_missions.suites import BASELINE

from ..config import BaseConfig, Count, Positive, WorkloadConfigs, default_to_suite
from ..statistics.sequential_test import MIN_SPEEDUP, StoppingCriteria
from ..statistics.speedup import ALPHA
from ..validation import StrictModel

# No measurement depends on these keys, so they may change after a mission has started.
_MUTABLE_KEYS = (
    "max_experiments",
    "max_minutes",
    "patience",
    "proposer",
    "command",
    "command_timeout_s",
    "driven_by",
)


class AcceptanceConfig(StrictModel):
    """What a candidate must show. `alpha` bounds the probability of any false confirmation."""

    min_speedup: Annotated[float, Field(ge=MIN_SPEEDUP)] = MIN_SPEEDUP
    alpha: Annotated[float, Field(gt=0, le=0.2)] = ALPHA
    seeds: Annotated[int, Field(ge=2, le=1000)] | None = None  # None makes each test sequential.
    minutes: Positive = 3  # The time limit of one sequential test.
    screen_seeds: Annotated[int, Field(gt=0, le=100)] = 2

    def to_criteria(self, alpha: float) -> StoppingCriteria:
        """Return the stopping criteria of one comparison at the significance level `alpha`."""
        return StoppingCriteria(
            min_speedup=self.min_speedup,
            alpha=alpha,
            seed_count=self.seeds,
            minutes=self.minutes,
            remedy=f"raise acceptance.{'seeds' if self.seeds else 'minutes'} in a new mission",
        )


class ResearchMission(BaseConfig):
    """A starting champion, and the acceptance criteria and budgets of the search."""

    held_out: WorkloadConfigs = default_to_suite("held-out")
    champion: str = BASELINE
    acceptance: AcceptanceConfig = AcceptanceConfig()
    max_experiments: Count = 100
    max_minutes: Positive = 15
    patience: Count = 40  # The loop stops after this many consecutive unconfirmed experiments.
    driven_by: str | None = None  # The author of the proposals, such as "a model", for the report.
    proposer: str = "optuna"
    command: list[str] = Field(default_factory=list)
    command_timeout_s: Positive = 600

    @model_validator(mode="after")
    def _validate_consistency(self) -> Self:
        held_out_labels = {workload.label for workload in self.held_out}
        if overlap := held_out_labels & {workload.label for workload in self.workloads}:
            raise ValueError(f"{min(overlap)!r} cannot be in both workloads and held_out")
        if (self.proposer == "command") != bool(self.command):
            raise ValueError(
                'proposer = "command" and command = ["program", "argument"] require each other, '
                f"got proposer = {self.proposer!r} and command = {self.command}"
            )
        return self

    def to_stored(self) -> dict[str, Any]:
        """Return the keys that may not change after the mission has started."""
        stored = super().to_stored()
        stored["held_out"] = [workload.to_stored() for workload in self.held_out]
        stored["champion"] = self.champion  # Always, as the default may change.
        return {key: value for key, value in stored.items() if key not in _MUTABLE_KEYS}
