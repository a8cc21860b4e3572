"""The training loop, and the preparation and diagnostics of a fit."""
