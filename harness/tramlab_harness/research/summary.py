"""Summarizes a ledger: the speedups over the starting champion, the leaderboard and the outcome."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from tramlab import TramlabError

from ..report.tables import format_speedup
from ..statistics.leaderboard import ExperimentStanding, rank_standings
from ..statistics.verdict import Verdict
from .ledger import Experiment, Ledger

_MAX_STANDINGS = 15


class ProgressPoint(NamedTuple):
    """The speedups over the starting champion of an experiment, and of the champion after it."""

    experiment: Experiment
    speedup: float | None  # None if none was measured.
    champion_speedup: float


@dataclass(frozen=True, kw_only=True)
class ResearchSummary:
    """The state of a research mission. Its fields are the keys of the command's JSON."""

    answer: list[str]
    champion: str
    start: str  # The starting champion.
    total: dict[str, Verdict]  # The closing comparisons, on "workloads" and on "held_out".
    verdicts: dict[str, int]  # The number of experiments with each verdict.
    leaderboard: list[ExperimentStanding]


def chain_speedups(experiments: Iterable[Experiment]) -> Iterator[ProgressPoint]:
    """Yield each of `experiments` with its speedup times those of the earlier confirmed ones."""
    champion_speedup = 1.0
    for experiment in experiments:
        measured = experiment.speedup or experiment.screen_speedup
        speedup = champion_speedup * measured if measured else None
        if experiment.verdict == "confirmed" and speedup:
            champion_speedup = speedup
        yield ProgressPoint(experiment, speedup, champion_speedup)


def rank_experiments(experiments: Iterable[Experiment]) -> list[ExperimentStanding]:
    """Return the standings of the 15 best `experiments`: confirmed ones first, then by speedup."""
    standings = (
        ExperimentStanding(
            experiment.experiment, experiment.recipe, experiment.verdict, experiment.stage, speedup
        )
        for experiment, speedup, _ in chain_speedups(experiments)
        if speedup
    )
    return rank_standings(standings)[:_MAX_STANDINGS]


def summarize_ledger(ledger: Ledger) -> ResearchSummary:
    """Return the summary of `ledger`. Raises `TramlabError` if it has no events."""
    if not ledger.segments:
        raise TramlabError(f"{ledger.path} is missing or empty, and a report is made from it.")
    start = champion = ledger.segments[0].champion
    answer = [f"Nothing was confirmed: the champion is still {start}."]
    if ledger.champions:
        champion = ledger.champions[-1].recipe
        answer = [f"The champion is {champion}."]

    total: dict[str, Verdict] = {}
    if end_events := [event for event in ledger.end_events if event.champion == champion]:
        total = {name: closing.to_verdict() for name, closing in end_events[-1].total.items()}
    if total:
        answer.append(
            "Against the starting champion, on fresh data and seeds: "
            f"{format_speedup(total['workloads'])} on the workloads, and "
            f"{format_speedup(total['held_out'])} on the held-out ones."
        )

    if drivers := dict.fromkeys(filter(None, (segment.driven_by for segment in ledger.segments))):
        answer.append(f"This mission was driven by {' and '.join(drivers)}.")

    if numbers := [str(segment.first_experiment) for segment in ledger.segments[1:]]:
        answer.append(
            f"The code, the data or the machine changed before experiment {', '.join(numbers)}, "
            "where the champion was measured again."
        )

    counts = Counter[str](experiment.verdict or "running" for experiment in ledger.experiments)
    breakdown = ", ".join(f"{count} {verdict}" for verdict, count in counts.items())
    status = f"{counts.total()} experiments in {ledger.elapsed_s / 60:.1f} minutes ({breakdown})"
    if ledger.has_ended:
        status += f"; it stopped because {ledger.end_events[-1].reason}"
    return ResearchSummary(
        answer=[*answer, f"{status}."],
        champion=champion,
        start=start,
        total=total,
        verdicts=dict(counts),
        leaderboard=rank_experiments(ledger.experiments),
    )
