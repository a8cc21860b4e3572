"""The model of a node: its terms, its outcome type, and the resulting likelihood."""
