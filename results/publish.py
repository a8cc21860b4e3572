"""Copies a result folder, small enough to keep in the repository. It still opens with `report`.

python results/publish.py SOURCE TARGET
"""

import shutil
import sys
from pathlib import Path

import pyarrow.parquet as pq

# Only a resumed run needs these. A research report is made from the ledger alone.
FOR_RESUMING = (".lock", "trials", "study.sqlite3", "superseded-*", "plugins")
BESIDE_A_LEDGER = ("runs.parquet", "traces.parquet")
# The report holds every figure. These are also shown on their own.
LINKED_PLOTS = ("profiles-", "fusion-map", "progress")
SNAPSHOTS_A_RUN = 10


def thin_traces(path):
    """Keep evenly spaced snapshots of each run, with its first and its last."""
    table = pq.read_table(path)
    times = table.select(["run_id", "time_s"]).to_pandas().groupby("run_id").time_s
    before_end = times.rank(method="dense", ascending=False) - 1
    count = times.transform("nunique")
    stride = -(-count // SNAPSHOTS_A_RUN)
    is_kept = (before_end % stride == 0) | (before_end == count - 1)
    pq.write_table(table.filter(is_kept.to_numpy()), path, compression="zstd")


def publish_results(source, target):
    is_research = (source / "ledger.jsonl").exists()
    left_out = FOR_RESUMING + BESIDE_A_LEDGER if is_research else FOR_RESUMING
    shutil.rmtree(target, ignore_errors=True)
    shutil.copytree(source, target, ignore=shutil.ignore_patterns(*left_out))
    for plot in target.glob("plots/*"):
        if not plot.name.startswith(LINKED_PLOTS):
            plot.unlink()
    if not is_research:
        thin_traces(target / "traces.parquet")


if __name__ == "__main__":
    publish_results(*map(Path, sys.argv[1:]))
