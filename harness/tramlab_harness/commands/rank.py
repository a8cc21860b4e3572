"""`tramlab rank`: take one recipe through the field's protocol, and rank it in the table."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Unpack

lazy from tramlab import TramlabError

from ..config import Config, FilePath, RecipeSource, format_recipe
from ..report.formatting import Table, format_ratio
from ..statistics.leaderboard import FieldStanding, compare_entries
from ..statistics.runs import compute_geometric_mean
from ..statistics.sequential_test import SequentialTest, StoppingCriteria, detect_uncounted_work
from ..storage.field_table import FieldTable, read_field_table, write_field_table
from ..storage.schema import ComparisonRole, Run, RunStatus
from ..system import get_versions, strip_local_version
from . import DEFAULT_EXECUTION, ExecutionFlags, ExecutionOptions, JsonFlag, Reply, start_workers
from .field import FieldResult, format_field_speedup, tabulate_standings
from .result import build_reply
lazy from ..execution.session import create_run_config, open_session
lazy from ..storage.directory import FIELD_FILE, RANK_FILE
lazy from ..storage.serialization import read_json, write_json
lazy from ..tuning.field_protocol import FieldMember, FieldProtocol, build_baseline_entry

_NEIGHBOR_COUNT = 3  # On each side.
_EXTREME_WORKLOAD_COUNT = 2
# Rounding differs between machines and changes single runs, but their mean by less than this.
_MAX_BASELINE_DRIFT = 1.2
_LIBRARIES_THAT_AFFECT_WORK = ("tramlab", "torch", "pytorch-optimizer", "schedulefree")


@dataclass(frozen=True, kw_only=True)
class LocalMeasurements:
    """The content of `rank.json`: what one draw beside the baseline showed on this machine."""

    name: str  # Of the member in the directory's table.
    step_cost: float | None  # Its time per update, over the baseline's.
    time_speedup: float | None  # Over the pairs in which both sides hit.
    baseline_check: float  # The baseline's work in the table, over its work here.
    notes: list[str]


@dataclass(frozen=True, kw_only=True)
class RankDetails(FieldStanding, LocalMeasurements):
    """A recipe's standing, with its neighbours. `tramlab rank --json` prints this."""

    of: int  # The number of members.
    ahead: list[FieldStanding]
    behind: list[FieldStanding]
    best_workloads: list[str]
    worst_workloads: list[str]


class RankResult(FieldResult):
    """One recipe's rank in a field. `rank` and `load` return it.

    Parameters
    ----------
    folder
        The result directory of a finished `rank`.

    Attributes
    ----------
    rank
        The recipe's rank, from 1.
    of
        The number of members, with the recipe and the baseline.
    details
        The interval of the rank, the neighbours, the speedups by workload and the cost per step.
    """

    _subject = "rank"

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        if not (folder / RANK_FILE).exists():
            raise TramlabError(f"{folder / RANK_FILE} is missing. Run again: {self._command}")
        local, standings = read_json(LocalMeasurements, folder / RANK_FILE), self.summary.standings
        index = [standing.name for standing in standings].index(local.name)
        speedups = standings[index].by_workload
        best_first = sorted(speedups, key=speedups.__getitem__, reverse=True)
        self.details = RankDetails(
            **vars(standings[index]) | vars(local),
            of=len(standings),
            ahead=standings[max(index - _NEIGHBOR_COUNT, 0) : index],
            behind=standings[index + 1 : index + 1 + _NEIGHBOR_COUNT],
            best_workloads=best_first[:_EXTREME_WORKLOAD_COUNT],
            worst_workloads=best_first[::-1][:_EXTREME_WORKLOAD_COUNT],
        )
        self.rank, self.of = self.details.rank, self.details.of
        answer = _describe_rank(self.details)
        self.summary = replace(self.summary, answer=answer, placement=self.details)

    @property
    def speedup(self) -> float | None:
        """The recipe's speedup in work."""
        return self.details.speedup

    def tables(self) -> list[Table]:
        details = self.details
        return [tabulate_standings("Its neighbours", [*details.ahead, details, *details.behind])]


def _describe_rank(details: RankDetails) -> list[str]:
    best, worst = (
        " and ".join(f"{name} ({format_ratio(details.by_workload[name])})" for name in names)
        for names in (details.best_workloads, details.worst_workloads)
    )
    rank = f"ranks {details.rank} of {details.of} ({details.rank_low} to {details.rank_high})"
    if details.dropped_after:
        rank = f"shares rank {details.rank} of {details.of} with all that were dropped early"
    speedup = format_field_speedup(details)
    answer = [
        f"{details.name} {rank}, at {speedup} the speed of the tuned Adam in work.",
        f"It is best on {best}, and worst on {worst}.",
    ]
    if details.step_cost:
        cost = format_ratio(details.step_cost)
        answer.append(f"On this machine, its update costs {cost} the baseline's.")
    if details.fault:
        answer.append(f"Runs that did not finish count as misses. The first: {details.fault}")
    return [*answer, *details.notes, f"It ran as {details.recipe}"]


def rank(
    recipe: RecipeSource, *, field: FilePath | None = None, **options: Unpack[ExecutionOptions]
) -> RankResult:
    """Give `recipe` the tuning and the draws that the members of a field had, and rank it there.

    Parameters
    ----------
    recipe
        As for `compare`. Its explicit settings stay fixed. The other loop settings are the
        baseline's, and the learning rate is tuned.
    field
        A `field.json`, or the result directory of a field mission. None is the shipped table.

    Returns
    -------
    The recipe's rank, and the table with the recipe in it.

    Raises
    ------
    TramlabError
        If the table is of other workloads, or the recipe never runs or has an invalid run.
    """
    with start_workers(options, ExecutionOptions) as pool:
        table = read_field_table(Path(field) if field else None)
        # Validated as a file first, so that it cannot set this invocation's fields, such as `out`.
        Config.from_content(table.protocol | {"recipes": [table.baseline.recipe]}, FIELD_FILE)
        config = Config.from_arguments(
            "rank", [recipe], {"field": field, **options}, **table.protocol
        )
        member = FieldMember(create_run_config(config, recipe))
        texts = [format_recipe(recipe)]
        with open_session("rank", config, pool, [member.run_config], recipes=texts) as session:
            protocol, directory = FieldProtocol(session), session.directory.path
            if protocol.compute_fingerprint() != table.fingerprint:
                raise TramlabError(
                    f"{Path(field or FIELD_FILE).name} was measured on another version of its "
                    "workloads or of the baseline. tramlab run field makes a new table, which "
                    "--field then names."
                )
            protocol.tune_rates([member])
            _validate_rankable([*runs for runs in member.trials.values()])
            paired_runs = protocol.run_first_draw_paired(member)
            _validate_rankable(member.runs)
            protocol.run_remaining_draws([member], table.baseline)
            entry = member.to_entry()
            others = [other for other in table.members if other.name != entry.name]
            write_field_table(directory, replace(table, members=[*others, entry]))
            write_json(directory / RANK_FILE, _measure_locally(entry.name, paired_runs, table))
    result = RankResult(directory)
    result.write_report(directory)
    return result


def _validate_rankable(runs: Sequence[Run]) -> None:
    """Raise `TramlabError` if any of `runs` is invalid, or if none of them ran."""
    invalid = [run for run in runs if run.status is RunStatus.INVALID]
    never_ran = all(run.status in (RunStatus.ERROR, RunStatus.UNSUPPORTED) for run in runs)
    if invalid or (runs and never_ran):
        run = (invalid or runs)[0]
        raise TramlabError(f"It cannot be ranked. On {run.workload}: {run.reason}")


def _measure_locally(name: str, runs: Sequence[Run], table: FieldTable) -> LocalMeasurements:
    """Summarize the first draw's `runs` of the member `name` and the baseline."""
    test = SequentialTest(runs, StoppingCriteria(seed_count=1))
    baseline = build_baseline_entry([run for run in runs if run.role == ComparisonRole.BASELINE])
    drift = compare_entries(baseline, table.baseline, table.courses).speedup
    assert drift is not None
    step_costs = [
        (candidate.total_s / candidate.steps) / (other.total_s / other.steps)
        for candidate, other in test.pairs
        if candidate.total_s and candidate.steps and other.total_s and other.steps
    ]
    notes = []
    if not 1 / _MAX_BASELINE_DRIFT < drift < _MAX_BASELINE_DRIFT:
        notes.append(
            f"The baseline is {drift:.2f}x as fast in work here as in the table, so the table may "
            "not hold on this machine. tramlab run field makes one that does."
        )
    if versions := ", ".join(
        f"{library} {table.versions.get(library)}"
        for library in _LIBRARIES_THAT_AFFECT_WORK
        if strip_local_version(table.versions.get(library, ""))
        != strip_local_version(get_versions()[library])
    ):
        notes.append(f"The table was made with other versions than yours: {versions}.")
    if cause := detect_uncounted_work(test.strata):
        notes.append(f"The rank may flatter it, since {cause}.")
    return LocalMeasurements(
        name=name,
        step_cost=compute_geometric_mean(step_costs) if step_costs else None,
        time_speedup=test.estimate_hit_speedup("time").speedup,
        baseline_check=drift,
        notes=notes,
    )


def main(
    recipe: str,
    /,
    *,
    field: Path | None = None,
    flags: ExecutionFlags = DEFAULT_EXECUTION,
    json: JsonFlag = False,
) -> Reply:
    """Rank a recipe among more than 120 optimizers, by its work to the target.

    Parameters
    ----------
    recipe
        Such as torch.optim.NAdam, or myopt.MyOptimizer for a class in myopt.py.
    field
        A field.json, or the result directory of a field mission. By default, the shipped table.
    """
    result = rank(recipe, field=field, **vars(flags))
    return build_reply(result, result.details)
