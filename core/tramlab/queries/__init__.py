"""Queries on a fitted flow: densities, samples, probabilities and effects."""
