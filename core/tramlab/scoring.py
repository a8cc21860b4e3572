"""Fast evaluation of many weight snapshots of one fit."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
import torch

from .data.columns import Columns
from .flow import CausalFlowDAG
from .model.likelihood import compute_mean_nll
from .model.main_effects import MainEffects
from .model.node import Node
from .model.outcomes import Spec
from .queries.validation import read_query_columns
from .training.fit_data import EncodedRows
from .training.preparation import FitPreparation


class WeightScorer:
    """Evaluates weight snapshots of a first fit to `train` and `val`, encoding the data once.

    Classical nodes are evaluated on `train`, and flexible ones on `test`. A snapshot concatenates
    the float32 weights of `nodes` (default: all nodes, in the order of `spec`), and has the
    result of `Training.main_effects`.
    """

    def __init__(
        self,
        spec: Spec,
        train: pd.DataFrame,
        test: pd.DataFrame | None,
        val: pd.DataFrame | None = None,
        nodes: Sequence[str] | None = None,
    ) -> None:
        self._flow = CausalFlowDAG(spec)
        scored_nodes = [self._flow.node(name) for name in nodes or spec]
        with torch.no_grad():
            for node_fit in FitPreparation(spec, scored_nodes, train, val).make_node_fits():
                node_fit.commit_to_node()
        self._rows: dict[Node, EncodedRows] = {}
        self._columns: dict[Node, Columns] = {}
        for node in scored_nodes:
            columns = read_query_columns(spec, [node], train if node.spec.classical else test)
            self._columns[node] = columns
            self._rows[node] = EncodedRows.from_columns(
                node.fitted_encoder, columns, torch.float32, node.weights.device
            )

    def get_flow(
        self, weights: np.ndarray, main_effects: Mapping[str, MainEffects]
    ) -> CausalFlowDAG:
        """Return the flow at a snapshot's `weights` and `main_effects`, until the next call."""
        sizes = [node.architecture.size for node in self._rows]
        for node, part in zip(self._rows, torch.from_numpy(weights).split(sizes)):
            node.weights.data.copy_(part)
            encoder, effects = node.fitted_encoder, main_effects.get(node.name, {})
            if effects is not encoder.main_effects and (effects or encoder.main_effects):
                node.set_encoder(encoder := replace(encoder, main_effects=effects))
                rows = self._rows[node]
                batch = encoder.replace_main_effects(rows.batch, self._columns[node])
                self._rows[node] = rows._replace(batch=batch)
        return self._flow

    @torch.inference_mode()
    def compute_nlls(
        self, weights: np.ndarray, main_effects: Mapping[str, MainEffects]
    ) -> np.ndarray:
        """Return each node's mean NLL at a snapshot. A non-finite NLL becomes infinity."""
        self.get_flow(weights, main_effects)
        nlls = np.array([_compute_nll(node, rows) for node, rows in self._rows.items()])
        return np.where(np.isfinite(nlls), nlls, np.inf)


def _compute_nll(node: Node, rows: EncodedRows) -> float:
    """Return the mean NLL of `node` on `rows`."""
    views = node.architecture.make_views(node.weights.data[None])
    return compute_mean_nll(node.architecture, views, rows.batch).item() + rows.mean_offset
