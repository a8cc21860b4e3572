"""Conversion of data frames to tensors. This package does not depend on the model."""
