"""Merges result directories, and summarizes them as leaderboards and an answer in sentences."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tramlab import TramlabError

from ..statistics.leaderboard import (
    Leaderboard,
    OverallRanking,
    QueryStanding,
    build_leaderboards,
    build_overall_rankings,
    summarize_queries,
)
from ..statistics.runs import evaluate_targets
from ..statistics.studies import Study, analyze_study
from ..statistics.verdict import Verdict, describe_trivial_workloads
from ..storage.directory import VERDICT_FILE, Manifest, read_manifest
from ..storage.schema import ComparisonRole, Run, Trace, TuningRecord, TuningSummary
from ..storage.serialization import read_json
from ..storage.tables import read_runs, read_traces, read_tuning_record
from .causal_queries import describe_tradeoffs
from .tables import FailureGroup, format_speedup, group_failures


@dataclass
class MergedResults:
    """The content of one or more result directories."""

    targets: Mapping[str, Any]  # New values of `practical` and `tight`, to rescore the runs with.
    baseline: str = ""  # The baseline's name in the first directory.
    manifests: list[Manifest] = field(default_factory=list)
    runs: list[Run] = field(default_factory=list)
    tuning: TuningRecord = field(default_factory=TuningRecord)
    verdicts: list[Verdict] = field(default_factory=list)
    _traces: dict[tuple[int, str], Trace] = field(default_factory=dict)
    _code_digests: dict[tuple[str, str], str] = field(default_factory=dict)  # By workload, label.

    @classmethod
    def from_directories(
        cls,
        directories: Sequence[Path],
        practical: float | None = None,
        tight: float | None = None,
        requires_traces: bool = True,
    ) -> MergedResults:
        """Read `directories`, and rescore their runs if `practical` or `tight` is given."""
        given = {"practical": practical, "tight": tight}
        merged = cls({name: value for name, value in given.items() if value is not None})
        for name, value in merged.targets.items():
            if not 0 < value < math.inf:
                raise TramlabError(f"{name} must be finite and greater than 0, got {value!r}.")
        for index, directory in enumerate(directories):
            merged._add_directory(directory, index, len(directories) > 1, requires_traces)
        if not merged.runs:
            raise TramlabError("There is no finished run yet: runs.parquet is missing.")
        return merged

    def get_traces(self, runs: Sequence[Run]) -> list[Trace]:
        """Return the traces of those `runs` that have one."""
        keys = ((run.directory_index, run.run_id) for run in runs)
        return [self._traces[key] for key in keys if key in self._traces]

    def _add_directory(
        self, directory: Path, index: int, names_by_recipe: bool, requires_traces: bool
    ) -> None:
        """Add the content of `directory`, unless it is a copy of one that was added."""
        manifest = read_manifest(directory)
        if any(manifest.id == other.id for other in self.manifests):
            return
        runs = [replace(run, directory_index=index) for run in read_runs(directory)]
        traces = read_traces(directory, runs)
        missing_count = sum(run.finished and run.run_id not in traces for run in runs)
        if missing_count and (requires_traces or self.targets):
            path = directory / "traces.parquet"
            fault = f"lacks {missing_count} of the runs" if path.exists() else "is missing"
            raise TramlabError(
                f"{path} {fault}, and a report's curves are made from it. "
                "In Python, tramlab_harness.load reads the runs and the leaderboard without it."
            )
        self._traces |= {(index, run_id): trace for run_id, trace in traces.items()}
        if self.targets:
            runs = [replace(run, **self.targets) for run in runs]
            runs = [evaluate_targets(r, traces[r.run_id]) if r.finished else r for r in runs]
        elif (directory / VERDICT_FILE).exists():
            self.verdicts.append(read_json(Verdict, directory / VERDICT_FILE))

        baseline, header = manifest.baseline, manifest.parse_header()
        if names_by_recipe and header.kind != "run":
            baseline, runs = header.baseline, list(map(_name_by_recipe, runs))
        self.baseline = self.baseline or baseline
        self._add_runs(runs, read_tuning_record(directory), manifest.code, f" (folder {index + 1})")
        self.manifests.append(manifest)

    def _add_runs(self, runs: list[Run], tuning: TuningRecord, code: str, suffix: str) -> None:
        """Add `runs`. A name that is taken by other `code` or another search gets `suffix`."""
        retuned = tuning.summaries.keys() & self.tuning.summaries.keys()
        digests = self._code_digests
        changed = {
            run.label for run in runs if digests.get((run.workload, run.label), code) != code
        }
        changed.discard(self.baseline)
        for run in runs:
            if run.label in changed or (run.track == "tuned" and run.contestant in retuned):
                run = replace(run, label=run.label + suffix, contestant=run.contestant + suffix)
            self.runs.append(run)
            digests[run.workload, run.label] = code
        names = {name: name + suffix if name in retuned else name for name in tuning.summaries}
        self.tuning.summaries.update({names[name]: tuning.summaries[name] for name in names})
        self.tuning.trials.extend(replace(t, label=names[t.label]) for t in tuning.trials)


def _name_by_recipe(run: Run) -> Run:
    """Rename a side of a comparison, since "candidate" is another recipe in each directory."""
    if run.role not in ComparisonRole:
        return run
    return replace(run, label=run.recipe, contestant=run.recipe, role=None)


@dataclass(frozen=True, kw_only=True)
class MissionSummary:
    """The findings of one or more result directories. Commands print this as JSON."""

    answer: list[str]
    baseline: str
    overall: list[OverallRanking]
    leaderboards: list[Leaderboard]
    causal_queries: list[QueryStanding]
    failures: list[FailureGroup]
    tuning: dict[str, TuningSummary]
    study: Study | None
    commands: list[str]  # Those that reproduce it.


def summarize_results(merged: MergedResults) -> MissionSummary:
    """Summarize `merged`. The answer is its verdicts, or its study's finding, or the leaders."""
    header = merged.manifests[0].parse_header()
    workload_order = [workload.name for workload in header.workloads]
    boards = build_leaderboards(merged.runs, merged.baseline, workload_order)
    rankings = build_overall_rankings(boards)
    study = analyze_study(header.study, merged.runs, merged.baseline)
    if merged.verdicts:
        answer = [*(f"{v.verdict}: {v.reason.rstrip('.')}.", *v.notes) for v in merged.verdicts]
    elif study:
        answer = study.answer
    else:
        shows_machine = len({ranking.machine for ranking in rankings}) > 1
        answer = [_describe_leader(ranking, shows_machine) for ranking in rankings]
        answer += describe_trivial_workloads(merged.runs)
        answer += describe_tradeoffs(boards)
    partial_notes = [
        f"These results are partial. To finish them, run again: {manifest.command}"
        for manifest in merged.manifests
        if not manifest.finished
    ]
    rescoring = [f"tramlab report DIR --{name} {gap}" for name, gap in merged.targets.items()]
    return MissionSummary(
        answer=answer + partial_notes,
        baseline=merged.baseline,
        overall=rankings,
        leaderboards=boards,
        causal_queries=[*summarize_queries(board) for board in boards],
        failures=group_failures(merged.runs),
        tuning=merged.tuning.summaries,
        study=study,
        commands=[manifest.command for manifest in merged.manifests] + rescoring,
    )


def _describe_leader(ranking: OverallRanking, shows_machine: bool) -> str:
    leader, is_tuned = ranking.entries[0], ranking.track == "tuned"
    prefix = "After tuning, " if is_tuned else ""
    if shows_machine:
        prefix += f"on {ranking.machine}, "
    if not leader.score:
        return f"{prefix}no recipe reached the practical target on most seeds."
    baseline = "the tuned baseline" if is_tuned else "the baseline"
    facts = []
    if leader.is_baseline:
        facts.append(f"it is {baseline}")
    elif leader.speedup:
        facts.append(f"speedup over {baseline} {format_speedup(leader)}")
    verb, scope = "leads", "this workload"
    if len(ranking.boards) > 1:
        verb = "leads by profile score"
        scope = f"{leader.workloads} of {len(ranking.boards)} workloads"
    facts.append(f"{leader.hits} of {leader.runs} runs hit on {scope}")
    return f"{prefix}{leader.contestant} {verb}: {', '.join(facts)}."
