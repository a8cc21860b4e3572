"""Fits the models of the peer libraries, through their public calls.

`tramdag` is the method's reference implementation. NGBoost (Duan et al. 2020) boosts the
parameters of a distribution with trees.
"""

from typing import Any

import numpy as np
import pandas as pd
import torch
lazy import tramdag
lazy from ngboost import NGBClassifier, NGBRegressor
lazy from ngboost.distns import k_categorical

from tramlab import ContinuousNode, Spec
from tramlab.toolkit import NodeSpec

# The options of tramdag's `fit` that it recommends for early stopping.
TRAMDAG_RECOMMENDED: frozendict[str, Any] = frozendict(
    epochs=4000, schedule="plateau", plateau_patience=15, freeze_patience=50
)
# At its default learning rate, a tenth of this, it needs about ten times as many rounds.
_NGBOOST_SETTINGS = frozendict(n_estimators=5000, learning_rate=0.1, verbose=False)
_NGBOOST_EARLY_STOPPING_ROUNDS = 20


def fit_tramdag(
    spec: Spec, train: pd.DataFrame, val: pd.DataFrame | None, seed: int = 0, **options: Any
) -> Any:
    """Return tramdag's flow for `spec`, fitted by Adam at 1e-2 on batches of 512 with `options`."""
    torch.manual_seed(seed)
    flow = tramdag.CausalFlowDAG({name: _to_tramdag_node(node) for name, node in spec.items()})
    return flow.fit(train, val, learning_rate=1e-2, batch_size=512, verbose=0, seed=seed, **options)


def _to_tramdag_node(node: NodeSpec) -> Any:
    if isinstance(node, ContinuousNode):
        return tramdag.ContinuousNode(dict(node.parents), node.transform)
    return tramdag.OrdinalNode(len(node.labels), dict(node.parents))


def fit_tramdag_with_lbfgs(spec: Spec, data: pd.DataFrame, iteration_count: int) -> None:
    """Run full-batch float64 L-BFGS on tramdag's model: its closest analogue of `fit_classical`."""
    flow = fit_tramdag(spec, data, None, epochs=1).double()  # The public way to set its ranges.
    columns = {name: torch.tensor(data[name].to_numpy(), dtype=torch.float64) for name in spec}
    optimizer = torch.optim.LBFGS(
        flow.parameters(), max_iter=iteration_count, line_search_fn="strong_wolfe"
    )

    def compute_loss() -> torch.Tensor:
        optimizer.zero_grad()
        loss = -torch.stack(list(flow.node_log_prob(columns).values())).sum(0).mean()
        loss.backward()
        return loss

    optimizer.step(compute_loss)


class NGBoostNode:
    """NGBoost's fit of the node `name`, stopped early on `val`. Ordinal parents are numeric."""

    def __init__(
        self, name: str, node: NodeSpec, train: pd.DataFrame, val: pd.DataFrame, seed: int
    ) -> None:
        self._name, self._parents = name, list(node.parents)
        if node.labels:
            distribution = k_categorical(len(node.labels))
            self._model = NGBClassifier(Dist=distribution, random_state=seed, **_NGBOOST_SETTINGS)
        else:
            self._model = NGBRegressor(random_state=seed, **_NGBOOST_SETTINGS)
        arrays = (*self._to_arrays(train), *self._to_arrays(val))
        self._model.fit(*arrays, early_stopping_rounds=_NGBOOST_EARLY_STOPPING_ROUNDS)

    def _to_arrays(self, data: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
        """Return the parents and the outcome in `data`."""
        return data[self._parents].to_numpy(float), data[self._name].to_numpy()

    def compute_nll(self, data: pd.DataFrame) -> float:
        """Return the mean NLL on `data`, at the round with the best validation loss."""
        parents, outcome = self._to_arrays(data)
        model = self._model
        parameters = model.pred_param(parents, max_iter=model.best_val_loss_itr + 1)
        return float(model.Manifold(parameters.T).total_score(outcome))
