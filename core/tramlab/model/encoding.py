"""Encoding of validated columns as a node's batch: the outcome's basis and whitened parents."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any, Self, cast

import numpy as np
import torch

from ..data.batches import Batch
from ..data.columns import Columns
from ..data.inputs import TermInputs
from ..data.memory import ENCODING_BLOCK_SIZE, concatenate_rows, make_row_slices
from ..data.scaling import ColumnScale
from ..errors import TramlabError, format_names
from .main_effects import MainEffect, MainEffects, sum_main_effects
from .outcomes import NodeSpec, Outcome, Spec
from .terms import Term, TermRole, group_by_network
from .transforms import Cutpoints

_NEW_FLOW_REMEDY = "Fit a new CausalFlowDAG to this data."


@dataclass(frozen=True, eq=False)
class NodeEncoder:
    """A node's float64 preprocessing, which its first training data fix, and its main effects."""

    name: str
    outcome: Outcome
    inputs: dict[Term, TermInputs | None]  # One per network; None if it has no parents.
    main_effects: MainEffects = field(default_factory=dict)  # Of all parents of a network, or none.

    @classmethod
    def from_columns(
        cls,
        name: str,
        outcome: Outcome,
        terms: tuple[Term, ...],
        columns: Columns,
        scales: Mapping[str, ColumnScale],
    ) -> Self:
        """Fit an encoder for `outcome` and `terms` to the training `columns` and `scales`."""
        inputs = {term: _fit_term_inputs(term, terms, columns, scales) for term in terms}
        return cls(name, outcome, inputs)

    @cached_property
    def _linear_term(self) -> Term:
        """The term that holds all linear shifts."""
        return next(term for term in self.inputs if term.role is TermRole.LINEAR_SHIFT)

    @property
    def linear_inputs(self) -> TermInputs | None:
        """The inputs of the linear shift, or None if it has no parents."""
        return self.inputs[self._linear_term]

    @cached_property
    def parent_scales(self) -> dict[str, ColumnScale]:
        """The scale of each parent, by name."""
        term_inputs = filter(None, self.inputs.values())
        return {name: scale for inputs in term_inputs for name, scale in inputs.scales.items()}

    def encode_batch(self, columns: Columns, dtype: torch.dtype, device: torch.device) -> Batch:
        """Return all rows of `columns` as a single-node batch."""
        inputs = (
            term_inputs.encode(columns, dtype, device) if term_inputs else None
            for term_inputs in self.inputs.values()
        )
        basis = self.outcome.compute_basis(columns[self.name], dtype, device)
        return self.replace_main_effects(Batch(basis, tuple(inputs)), columns)

    def replace_main_effects(self, batch: Batch, columns: Columns) -> Batch:
        """Return the single-node `batch` of `columns` with this encoder's main effects."""
        if not (effects := self.main_effects):
            return batch if batch.main_effects is None else batch._replace(main_effects=None)
        reference = next(inputs for inputs in batch.inputs if inputs is not None)

        def compute_block(row_slice: slice) -> torch.Tensor:
            """Return the main effects of the rows in `row_slice`, in the layout of `Batch`."""
            total = sum_main_effects(effects, self.parent_scales, effects, columns, row_slice)
            if self.logit_effects:
                total = np.vstack((total, self.compute_theta_offsets(columns, row_slice)))
            return torch.from_numpy(total[None])

        block_rows = ENCODING_BLOCK_SIZE // self.outcome.transform.size
        row_slices = make_row_slices(batch.rows, block_rows if self.logit_effects else batch.rows)
        blocks = map(compute_block, row_slices)
        return batch._replace(
            main_effects=concatenate_rows(blocks, batch.rows, reference.dtype, reference.device)
        )

    @cached_property
    def logit_effects(self) -> MainEffects:
        """The effects on the logits of the node's levels, by parent."""
        return {name: effect.logits for name, effect in self.main_effects.items() if effect.logits}

    def compute_theta_offsets(self, columns: Columns, row_slice: slice) -> np.ndarray:
        """Return the `theta` that `logit_effects` give, as float64 of shape (size, row_count)."""
        effects = self.logit_effects
        logits = sum_main_effects(effects, self.parent_scales, effects, columns, row_slice)
        return cast(Cutpoints, self.outcome.transform).convert_logits(logits)

    def validate_levels(
        self, spec: Spec, columns: Columns, remedy: str = "Train on rows that have it."
    ) -> None:
        """Raise `TramlabError`, ending in `remedy`, if a parent has a level unseen in training."""
        for name, scale in self.parent_scales.items():
            if name in columns and (unseen := scale.find_unseen_levels(columns[name])):
                labels = format_names(spec[name].labels[level] for level in unseen)
                raise TramlabError(
                    f"Level {labels} of {name!r} was never seen in training, so its effect on "
                    f"{self.name!r} is unknown. {remedy}"
                )

    def validate_interventions(self, spec: Spec, intervened: Columns) -> None:
        """Raise `TramlabError` for an unseen level, or a network input far outside its range."""
        self.validate_levels(spec, intervened)
        for name, scale in self.parent_scales.items():
            if name not in intervened or scale.extent is None:
                continue
            minimum, maximum = scale.extent
            width = maximum - minimum
            values = intervened[name]
            if len(out_of_range := values[(values < minimum - width) | (values > maximum + width)]):
                raise TramlabError(
                    f"do sets {name!r} to {out_of_range[0]:g}, but the network of {self.name!r} "
                    f"was trained on values from {minimum:g} to {maximum:g}. Stay near that range, "
                    "or use an 'ls' edge, which can extrapolate."
                )

    def update_for_refit(
        self,
        spec: Spec,
        columns: Columns,
        arranged_values: np.ndarray,
        scales: Mapping[str, ColumnScale],
    ) -> Self:
        """Return a copy with the extents and the aliasing of the new training `columns`.

        Ranges and scalings are fixed by the first fit, so dissimilar data raises `TramlabError`.
        """
        self.validate_levels(spec, columns, _NEW_FLOW_REMEDY)
        if not self.outcome.is_compatible(arranged_values):
            raise _make_drift_error(self.name)
        for name, scale in self.parent_scales.items():
            if not scale.is_compatible(columns[name], scales[name]):
                raise _make_drift_error(name)
        inputs = {
            term: previous and previous.extend_range(columns)
            for term, previous in self.inputs.items()
        }
        if (previous := self.linear_inputs) is None:
            return replace(self, inputs=inputs)
        current = _fit_linear_inputs(self._linear_term, self.inputs, columns, scales)
        if not set(previous.aliased) <= set(current.aliased):
            raise TramlabError(
                f"The parents of {self.name!r} were collinear in this flow's first fit. "
                f"{_NEW_FLOW_REMEDY}"
            )
        linear = replace(previous, aliased=current.aliased, nullity=current.nullity)
        return replace(self, inputs=inputs | {self._linear_term: linear})

    def get_state(self) -> dict[str, Any]:
        """Return the state for `from_state`: JSON data, except for numpy arrays."""
        terms = [inputs and asdict(inputs) for inputs in self.inputs.values()]
        effects = {parent: asdict(effect) for parent, effect in self.main_effects.items()}
        state = {"name": self.name, "terms": terms, "main_effects": effects}
        return state | self.outcome.get_state()

    @classmethod
    def from_state(cls, node: NodeSpec, state: Mapping[str, Any]) -> Self:
        """Rebuild the encoder of `node` from the output of `get_state`."""
        inputs = zip(
            group_by_network(node.terms), map(_restore_inputs, state["terms"]), strict=True
        )
        effects = {
            parent: MainEffect.from_state(effect)
            for parent, effect in state.get("main_effects", {}).items()
        }
        return cls(state["name"], node.restore_outcome(state), dict(inputs), effects)


def _fit_term_inputs(
    term: Term, terms: Iterable[Term], columns: Columns, scales: Mapping[str, ColumnScale]
) -> TermInputs | None:
    """Return the whitened inputs of `term`, one of a node's `terms`. None if it has no parents."""
    if not term.parents:
        return None
    if term.role is TermRole.LINEAR_SHIFT:
        return _fit_linear_inputs(term, terms, columns, scales)
    network_scales = {
        parent: scales[parent].for_network(columns[parent]) for parent in term.parents
    }
    return TermInputs.for_network(network_scales, columns)


def _fit_linear_inputs(
    linear_term: Term, terms: Iterable[Term], columns: Columns, scales: Mapping[str, ColumnScale]
) -> TermInputs:
    """Return the whitened inputs of `linear_term`, one of a node's `terms`.

    A feature also counts as aliased if it depends linearly on the networks' parents, since a
    network could absorb its effect.
    """
    linear_scales = {parent: scales[parent] for parent in linear_term.parents}
    inputs = TermInputs.for_linear_shift(linear_scales, columns)
    all_scales = linear_scales | {
        parent: scales[parent] for term in terms for parent in term.parents
    }
    if len(all_scales) == len(linear_scales):
        return inputs
    features = range(len(inputs.whitening))
    jointly_aliased = TermInputs.for_linear_shift(all_scales, columns).aliased
    aliased = [feature for feature in jointly_aliased if feature in features]
    if set(aliased) <= set(inputs.aliased):
        return inputs
    return replace(inputs, aliased=aliased, nullity=inputs.nullity + 1)


def _restore_inputs(state: Mapping[str, Any] | None) -> TermInputs | None:
    """Rebuild `TermInputs` from their stored fields, or return None for None."""
    if state is None:
        return None
    scales = {name: ColumnScale(**scale) for name, scale in state["scales"].items()}
    return TermInputs(scales, np.array(state["whitening"]), state["aliased"], state["nullity"])


def _make_drift_error(column: str) -> TramlabError:
    """Return the error for a `column` that lies far from its range in the first fit."""
    return TramlabError(
        f"Column {column!r} lies far from the range of this flow's first fit. {_NEW_FLOW_REMEDY}"
    )
