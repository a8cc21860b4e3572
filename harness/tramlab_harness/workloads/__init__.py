"""From a workload's name, files or object to its rows, references, targets and budgets."""
