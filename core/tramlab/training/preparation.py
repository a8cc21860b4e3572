"""Validates the data of a fit, and initializes each node from it."""

import math
from collections.abc import Mapping

import numpy as np
import pandas as pd
import torch

from ..data.columns import Columns, select_columns
from ..data.memory import raise_mmap_threshold
from ..data.scaling import ColumnScale
from ..errors import TramlabError
from ..model.encoding import NodeEncoder
from ..model.node import Node
from ..model.outcomes import NodeSpec, NominalNode, Spec
from ..model.terms import TermRole
from ..optim.problem import NodeInfo
from .fit_data import FitData
from .node_fit import NodeFit


class FitPreparation:
    """The validated data and column scales for fitting `nodes` of `spec`."""

    def __init__(
        self,
        spec: Spec,
        nodes: list[Node],
        train: pd.DataFrame,
        val: pd.DataFrame | None = None,
        seed: int = 0,
    ) -> None:
        raise_mmap_threshold()
        self._spec = spec
        self._nodes = nodes
        self._graph = frozenset(spec)
        column_names = [name for node in nodes for name in node.column_names]
        self._series = select_columns(train, column_names, "training data")
        columns = self._read_columns(self._series, "training data")
        validation_columns = None
        if val is not None:
            validation_columns = self._read_columns(
                select_columns(val, column_names, "validation data"), "validation data"
            )
        self._scales: Mapping[str, ColumnScale] = {
            name: _compute_valid_scale(name, spec[name], values) for name, values in columns.items()
        }
        self.data = FitData(columns, validation_columns, seed, nodes[0].weights.device)

    def _read_columns(self, selected: Mapping[str, pd.Series], source_name: str) -> Columns:
        """Return the validated values of the `selected` columns. Errors name `source_name`."""
        return {
            name: self._spec[name].read_column_in_support(series, source_name)
            for name, series in selected.items()
        }

    def make_node_fits(self) -> list[NodeFit]:
        """Return a fit without stages for each node. A new node starts at its marginal."""
        return [self._make_node_fit(node) for node in self._nodes]

    def _make_node_fit(self, node: Node) -> NodeFit:
        """Return the fit of `node`, continuing from its weights if its outcome can be reused."""
        columns = self.data.train
        arranged_values = node.spec.arrange_values(columns[node.name])
        validation_values = None if self.data.val is None else self.data.val[node.name]
        previous_encoder = node.encoder
        is_continued = bool(
            previous_encoder
            and node.spec.can_reuse_outcome(
                previous_encoder.outcome, arranged_values, validation_values
            )
        )
        weights = node.weights.detach().clone()
        if is_continued:
            encoder = node.fitted_encoder.update_for_refit(
                self._spec, columns, arranged_values, self._scales
            )
        else:
            if previous_encoder:
                weights.copy_(node.make_initial_weights())
            outcome = node.spec.fit_outcome(
                self._series[node.name], arranged_values, validation_values, columns
            )
            encoder = NodeEncoder.from_columns(
                node.name, outcome, node.terms, columns, self._scales
            )
            theta = outcome.transform.to_theta(outcome.fit_marginal(arranged_values))
            weights[node.architecture.intercept_bias_slice] = torch.from_numpy(theta)
        architecture = node.architecture.with_transform(encoder.outcome.transform)
        has_main_effects = node.spec.has_main_effects
        is_linear = architecture.transform.is_linear
        info = NodeInfo(
            name=node.name,
            kind=node.spec.likelihood,
            edges=frozenset(node.spec.parents.values()),
            has_convex_form=has_main_effects
            or (is_linear and (node.spec.classical or node.spec.activation == "relu")),
            size=architecture.size,
            rows=len(arranged_values),
            has_validation=self.data.val is not None,
            fitted=is_continued,
            graph=self._graph,
            terms=tuple(node.spec.terms),
            has_main_effects=has_main_effects,
            has_trained_networks=is_continued and node.has_trained_networks,
            cell_count=math.prod(
                len(self._spec[parent].labels) or math.inf
                for parent, edge in node.spec.parents.items()
                if edge != TermRole.LINEAR_SHIFT
            ),
            level_count=len(node.spec.labels),
            is_nominal=isinstance(node.spec, NominalNode),
            is_spline=not is_linear,
        )
        return NodeFit(
            node=node,
            info=info,
            architecture=architecture,
            encoder=encoder,
            misspecification=node.spec.find_misspecification(arranged_values, encoder.outcome),
            weights=weights,
        )


def _compute_valid_scale(name: str, node: NodeSpec, values: np.ndarray) -> ColumnScale:
    """Return the scale of the column `name`, rejecting `values` that are constant or overflow."""
    scale = node.compute_scale(values)
    if not np.isfinite(scale.spreads[0]):
        raise TramlabError(f"Column {name!r} is too large to square in float64. Rescale it.")
    if scale.is_constant:
        raise TramlabError(
            f"Column {name!r} is constant, so it has nothing to model. Remove it from the DAG."
        )
    return scale
