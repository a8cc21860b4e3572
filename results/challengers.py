"""Tests whether any of the field's ten best, or the tuned Adam, is confirmed against `auto`.

python results/challengers.py DIRECTORY > challengers.json
"""

import json
import sys
from pathlib import Path

from tramlab_harness import compare
from tramlab_harness.statistics.leaderboard import rank_field
from tramlab_harness.storage.field_table import BASELINE_NAME, read_field_table

LEADER_COUNT = 10


def iter_verdicts(directory):
    others = [standing for standing in rank_field(read_field_table()) if standing.name != "auto"]
    members = [standing for standing in others if standing.name != BASELINE_NAME]
    baseline = next(standing for standing in others if standing.name == BASELINE_NAME)
    for index, entry in enumerate([*members[:LEADER_COUNT], baseline]):
        for suite in ("standard", "held-out"):
            out = Path(directory, f"{index}-{suite}")
            result = compare(entry.recipe, baseline="auto", workloads=[suite], out=out)
            yield {
                "name": entry.name,
                "suite": suite,
                "verdict": result.verdict,
                "speedup": result.speedup,
                "bound": result.details.bound,
                "reason": result.reason,
            }


if __name__ == "__main__":
    print(json.dumps(list(iter_verdicts(sys.argv[1])), indent=1))
