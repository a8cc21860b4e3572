"""From stored runs to speedups, verdicts and leaderboards. Nothing here runs a fit or plots."""
