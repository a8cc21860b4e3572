"""A complete fit: validate and prepare, run the loop, and only then update the nodes."""

import math
from collections.abc import Mapping
from dataclasses import replace
from time import perf_counter
from typing import Any

import pandas as pd
import torch

from ..data.columns import Columns
from ..errors import TramlabError
from ..model.node import Node
from ..model.outcomes import Spec
from ..optim.recipes import Optimizer, Recipe
from ..results import FitResult, NodeResult, Status
from .diagnostics import diagnose_fit, may_have_separation
from .loop import Callback, Training
from .node_fit import History, NodeFit, build_history
from .plan import plan_stages
from .preparation import FitPreparation


def fit_nodes(
    spec: Spec,
    nodes: list[Node],
    train: pd.DataFrame,
    val: pd.DataFrame | None = None,
    *,
    recipe: str | Recipe | type,
    options: Mapping[str, Any] = frozendict(),
    seed: int = 0,
    callback: Callback | None = None,
) -> tuple[FitResult, History]:
    """Fit `nodes` of `spec` to `train` with `recipe`, and return the result and the history.

    The arguments are those of `CausalFlowDAG.fit`. If it raises, the nodes are unchanged.
    """
    start_time = perf_counter()
    if not nodes:
        raise TramlabError("nodes is empty, so there is nothing to fit. Name a node, or pass None.")
    parsed_recipe = Recipe.parse(recipe)
    with torch.inference_mode(False), torch.no_grad():  # Regardless of the caller's mode.
        preparation = FitPreparation(spec, nodes, train, val, seed)
        fits = preparation.make_node_fits()
        plans = plan_stages(parsed_recipe, [node_fit.info for node_fit in fits], options)
        for node_fit, stages in zip(fits, plans):
            node_fit.set_stages(stages)
            node_fit.max_epochs = options.get("epochs", math.inf)
        Training(fits, preparation.data, start_time, callback).run()
        columns = preparation.data.train
        for node_fit in fits:
            if may_have_separation(node_fit, columns):
                _detect_separation(node_fit, spec, train)
        for node_fit in fits:
            node_fit.commit_to_node()
    results = {
        node_fit.info.name: _make_node_result(node_fit, stages[-1], columns)
        for node_fit, stages in zip(fits, plans)
    }
    fit_history = build_history(fits)
    return FitResult(results, perf_counter() - start_time), fit_history


def _detect_separation(node_fit: NodeFit, spec: Spec, train: pd.DataFrame) -> None:
    """Fit the linear terms of a flexible node alone, and mark `node_fit` if they separate.

    Weights that diverge in that fit also diverge alongside networks.
    """
    name = node_fit.info.name
    linear_spec = {**spec, name: spec[name].to_linear_spec()}
    linear_node = Node(name, linear_spec, seed=0)
    fit_nodes(linear_spec, [linear_node], train, recipe="irls")
    if linear_node.certificate and linear_node.certificate.separated:
        stored_weights = node_fit.weights.to(node_fit.node.weights.dtype).cpu().numpy()
        node_fit.certificate = replace(
            node_fit.certificate or linear_node.certificate,
            weights=stored_weights,
            separated=linear_node.certificate.separated,
        )
        node_fit.status = Status.NO_FINITE_OPTIMUM


def _make_node_result(fit: NodeFit, last_stage: Optimizer, columns: Columns) -> NodeResult:
    """Return the result of a finished `fit`, with its diagnostics on the training `columns`."""
    status, reason = diagnose_fit(fit, last_stage, columns)
    support, support_note = fit.encoder.outcome.describe_support()
    return NodeResult(
        status=status,
        nll=fit.nll,
        steps=fit.steps,
        epochs=len(fit.epoch_records),
        seconds=fit.seconds,
        finished_s=fit.finished_s,
        work=fit.work,
        reason=reason,
        support=support,
        support_note=support_note,
    )
