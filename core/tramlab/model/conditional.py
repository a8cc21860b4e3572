"""A node's distribution given its parents, at fixed weights. All queries are built on it."""

from collections.abc import Iterator
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from ..data.columns import Columns
from ..data.inputs import TermInputs
from ..data.memory import get_tile_row_count, make_row_slices, raise_mmap_threshold
from .activations import Activation
from .architecture import Architecture
from .encoding import NodeEncoder
from .frozen_terms import (
    FrozenTerm,
    freeze_main_effects,
    freeze_term,
    freeze_theta_offsets,
    sum_terms,
)
from .networks import LayerView
from .terms import Term, TermRole
from .transforms import Cutpoints
from .transforms.base import MIN_INCREMENT


class _ParameterTile(NamedTuple):
    """The coefficients and the shift for a slice of rows that fits the cache."""

    row_slice: slice
    coefficients: Tensor  # (1, size, row_count or 1)
    shift: Tensor | None  # (1, 1, row_count)


class ConditionalDistribution:
    """A node's distribution at a copy of `weights`, with all weight-only work precomputed."""

    def __init__(self, architecture: Architecture, encoder: NodeEncoder, weights: Tensor) -> None:
        raise_mmap_threshold()
        self.architecture = architecture
        self.encoder = encoder
        self.shifts: dict[Term, FrozenTerm] = {}
        self._outcome = encoder.outcome
        self._transform = architecture.transform
        self._weights = weights.detach().clone()
        self._dtype, self._device = weights.dtype, weights.device
        intercepts: list[tuple[list[LayerView], TermInputs | None, Activation]] = []
        views, activation = architecture.make_views(self._weights[None]), architecture.activation
        for (term, inputs), layers in zip(encoder.inputs.items(), views):
            parts = []
            network_inputs = inputs
            if inputs and term.parents[0] in encoder.main_effects:
                has_shift = any(encoder.main_effects[name].values.any() for name in term.parents)
                if has_shift or term.role is not TermRole.INTERCEPT:
                    parts.append(freeze_main_effects(encoder, term.parents, self._weights))
                if not layers[-1].weight.any():  # As after an additive fit.
                    network_inputs = None
            if term.role is TermRole.INTERCEPT:
                if network_inputs or not intercepts:  # Only the first has an output bias.
                    intercepts.append((layers, network_inputs, activation))
            elif network_inputs:
                parts.append(freeze_term(layers, network_inputs, activation))
            if parts:
                self.shifts[term] = sum_terms(parts) if len(parts) > 1 else parts[0]
        constrain = self._transform.to_coefficients
        offsets = [freeze_theta_offsets(encoder, self._weights)] if encoder.logit_effects else []
        if len(intercepts) == 1 and not offsets:  # The constraint can then be precomputed too.
            self._coefficients = freeze_term(*intercepts[0], constrain)
        else:
            self._coefficients = sum_terms(
                [freeze_term(*intercept) for intercept in intercepts] + offsets, constrain
            )
        self._tile_row_count = get_tile_row_count(
            _estimate_query_footprint(architecture), self._device
        )

    def is_built_from(self, encoder: NodeEncoder, weights: Tensor) -> bool:
        """Return whether this distribution is still valid for `encoder` and `weights`."""
        return (
            encoder is self.encoder
            and weights.dtype == self._dtype
            and weights.device == self._device
            and torch.equal(weights, self._weights)
        )

    def _iter_tiles(
        self, columns: Columns, row_count: int, dtype: torch.dtype
    ) -> Iterator[_ParameterTile]:
        """Yield the coefficients and the total shift for consecutive row slices of `columns`."""
        for row_slice in make_row_slices(row_count, self._tile_row_count):
            total_shift = None
            for term in self.shifts.values():
                shift = term(columns, row_slice).to(dtype)
                total_shift = shift if total_shift is None else total_shift + shift
            yield _ParameterTile(
                row_slice, self._coefficients(columns, row_slice).to(dtype), total_shift
            )

    def compute_row_losses(self, columns: Columns) -> Tensor:
        """Return the head's loss, of shape (1, row_count). The NLL adds the offsets to it."""
        values = columns[self.encoder.name]
        losses = []
        for row_slice, coefficients, shift in self._iter_tiles(columns, len(values), self._dtype):
            head_inputs = self._outcome.compute_head_inputs(values[row_slice], coefficients, shift)
            losses.append(self._transform.head.compute_loss(head_inputs))
        return _concatenate_tiles(losses)

    def compute_nll_offsets(self, columns: Columns) -> float | np.ndarray:
        """Return the NLL minus `compute_row_losses`, as a scalar or with one value per row."""
        return self._outcome.compute_nll_offsets(columns[self.encoder.name])

    def compute_latents(self, columns: Columns, rng: np.random.Generator) -> np.ndarray:
        """Return float64 latents that generate `columns`, drawing from `rng` within intervals."""
        values = columns[self.encoder.name]
        parts = [
            self._outcome.compute_latents(
                values[row_slice], _clamp_increments(coefficients), shift, rng
            )
            for row_slice, coefficients, shift in self._iter_tiles(
                columns, len(values), torch.float64
            )
        ]
        return _concatenate_tiles(parts).cpu().numpy()

    def generate_values(
        self, columns: Columns, latents: np.ndarray, dtype: torch.dtype
    ) -> np.ndarray:
        """Return the node's values for `latents`, given the parents in `columns`."""
        targets = torch.tensor(latents, dtype=dtype, device=self._device)
        parts = []
        for row_slice, coefficients, shift in self._iter_tiles(columns, len(latents), dtype):
            target = targets[row_slice]
            if shift is not None:
                target.sub_(shift.view(-1), alpha=self._transform.head.shift_sign)
            parts.append(self._transform.compute_inverse(_clamp_increments(coefficients), target))
        return self._outcome.decode(_concatenate_tiles(parts).cpu().numpy())

    def compute_probabilities(self, columns: Columns, row_count: int) -> np.ndarray:
        """Return a discrete node's class probabilities, of shape (level_count, row_count)."""
        cutpoints = cast(Cutpoints, self._transform)
        parts = (
            cutpoints.compute_probabilities(tile.coefficients, tile.shift)
            for tile in self._iter_tiles(columns, row_count, self._dtype)
        )
        if not self.encoder.parent_scales:
            return next(parts).cpu().numpy().repeat(row_count, 1)
        return _concatenate_tiles(list(parts)).cpu().numpy()


def _estimate_query_footprint(architecture: Architecture) -> int:
    """Return the approximate number of tensor elements per row during a query."""
    deep_networks = (network for network in architecture.networks if len(network.layers) > 1)
    activation_count = sum(
        layer.output_count for network in deep_networks for layer in network.layers
    )
    return activation_count + 4 * architecture.transform.size + 16


def _clamp_increments(coefficients: Tensor) -> Tensor:
    """Raise increments that underflowed to `MIN_INCREMENT`, so that the transform is invertible."""
    if coefficients.shape[2] == 1:  # The tensor is cached for later calls.
        coefficients = coefficients.clone()
    coefficients[:, 1:].clamp_min_(MIN_INCREMENT)
    return coefficients


def _concatenate_tiles(parts: list[Tensor]) -> Tensor:
    """Concatenate `parts` along the row axis, without copying a single part."""
    return parts[0] if len(parts) == 1 else torch.cat(parts, -1)
