"""The user-facing model, `CausalFlowDAG`."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral
from pathlib import Path
from typing import Any, Literal, Self
from urllib.parse import quote

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from . import storage
from .errors import FitWarning, TramlabError, UnsupportedError, format_names
from .model.node import Node
from .model.outcomes import Spec
from .model.precision import SUPPORTED_DTYPES, disable_autocast, validate_dtype
from .optim.recipes import Recipe
from .queries import density, effects, probabilities, sampling
from .queries.validation import read_query_columns
from .results import FitResult
from .spec import sort_topologically, validate_node_names
from .training.fit import fit_nodes
from .training.loop import Callback
from .training.node_fit import build_history
from .training.preparation import FitPreparation

_CLASSICAL_RECIPES = frozendict(irls="auto", lbfgs="lbfgs")  # "auto" also fits splines.

# Queries use a separate random stream, so that they never reproduce data that was simulated with
# the same seed.
_QUERY_STREAM = 0x7A3


class CausalFlowDAG(nn.Module):
    """A TRAM-DAG (Sick and Dürr 2025, arXiv:2503.16206).

    Each variable has its own model given its parents: `log p(x) = sum_i log p(x_i | parents_i)`.

    Parameters
    ----------
    spec
        Maps each variable's name to its node.
    seed
        Seeds the initial weights of the networks.
    device
        The torch device for fits and queries.

    Raises
    ------
    TramlabError
        If `spec` is not a valid DAG, `seed` is invalid, or `device` is unavailable.
    """

    def __init__(self, spec: Spec, seed: int = 0, device: str | torch.device = "cpu") -> None:
        super().__init__()
        self.order = sort_topologically(spec)
        self.spec = dict(spec)
        self.history = build_history([])
        seed = _validate_seed(seed)
        with torch.inference_mode(False):  # Inference tensors cannot be trained.
            self._ordered_nodes = {name: Node(name, self.spec, seed) for name in self.order}
            modules = {_make_module_key(name): self._ordered_nodes[name] for name in spec}
            self.nodes = nn.ModuleDict(modules)
            if device != "cpu":
                self._move_to_device(device)

    def _move_to_device(self, device: str | torch.device) -> None:
        """Move all weights to `device`, or raise `TramlabError` if it is unavailable."""
        try:
            self.to(device)
        except (RuntimeError, AssertionError) as error:
            raise TramlabError(f"device={device!r} is not available: {error}") from error

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Apply the conversion `fn` of `to`, `half` and the like, if its dtype is supported."""
        validate_dtype(fn(torch.empty(0, dtype=torch.float32)).dtype)
        return super()._apply(fn, recurse)

    def node(self, name: str) -> Node:
        """Return the torch module of one node.

        Parameters
        ----------
        name
            The node's name in the spec.

        Returns
        -------
        The module. Its `weights` are one flat parameter of shape (size,).

        Raises
        ------
        KeyError
            If the spec has no such node.
        """
        return self._ordered_nodes[name]

    def _select_nodes(self, names: Sequence[str] | None = None) -> list[Node]:
        """Return the modules of `names` (default: all nodes), in the order of the spec."""
        return [self.node(name) for name in validate_node_names(self.spec, names)]

    @disable_autocast
    def fit(
        self,
        train: pd.DataFrame,
        val: pd.DataFrame | None = None,
        optimizer: str | Recipe | type = "auto",
        *,
        nodes: Sequence[str] | None = None,
        seed: int = 0,
        callback: Callback | None = None,
        **options: Any,
    ) -> FitResult:
        """Fit nodes with a recipe, starting from the current weights.

        The flow changes only if the fit finishes. An unreliable result issues a `FitWarning`.

        Parameters
        ----------
        train
            The training rows, with a column for each fitted node and each of its parents.
        val
            Validation rows with the same columns, for early stopping and schedulers.
        optimizer
            A recipe, its text form, or the class of a recipe or of a torch optimizer.
        nodes
            The names of the nodes to fit. None selects all.
        seed
            Seeds the shuffling, the holdout split and the optimizer's random numbers.
        callback
            Called with the `Training` after every update. Returning True stops the fit.
        **options
            Overrides for the recipe's settings. Common ones are `epochs`, `learning_rate` (the
            setting `lr`: a number, or a dict by node), `batch_size`, `schedule`,
            `plateau_patience`, `freeze_patience`, `min_delta`, `restore_best` and `fuse`.

        Returns
        -------
        The result of each fitted node.

        Raises
        ------
        TramlabError
            If the data, the recipe or an option is invalid.
        UnsupportedError
            If the recipe does not support one of the nodes.
        """
        learning_rates = options.get("learning_rate", options.get("lr"))
        if isinstance(learning_rates, Mapping):
            validate_node_names(self.spec, list(learning_rates), "learning_rate")
        result, self.history = fit_nodes(
            self.spec,
            self._select_nodes(nodes),
            train,
            val,
            recipe=optimizer,
            options=options,
            seed=_validate_seed(seed),
            callback=callback,
        )
        return _warn_if_unreliable(result)

    @disable_autocast
    def fit_classical(
        self,
        train: pd.DataFrame,
        method: Literal["irls", "lbfgs"] = "irls",
        *,
        nodes: Sequence[str] | None = None,
    ) -> FitResult:
        """Compute the exact maximum likelihood fit of classical nodes, full-batch and in float64.

        Parameters
        ----------
        train
            The training rows.
        method
            "irls" for Newton steps, or "lbfgs". Spline nodes always use L-BFGS.
        nodes
            The names of the nodes to fit. None selects all.

        Returns
        -------
        The result of each fitted node.

        Raises
        ------
        TramlabError
            If the data or `method` is invalid.
        UnsupportedError
            If a selected node has an edge other than "ls".
        """
        selected_nodes = self._select_nodes(nodes)
        if method not in _CLASSICAL_RECIPES:
            raise TramlabError(f"method must be 'irls' or 'lbfgs', got {method!r}.")
        if flexible_names := [node.name for node in selected_nodes if not node.spec.classical]:
            raise UnsupportedError(
                "fit_classical needs nodes whose edges are all 'ls', unlike "
                f"{format_names(flexible_names)}. "
                "Use fit, or name the classical nodes with nodes=."
            )
        result, self.history = fit_nodes(
            self.spec, selected_nodes, train, recipe=_CLASSICAL_RECIPES[method]
        )
        return _warn_if_unreliable(result)

    @disable_autocast
    @torch.no_grad()
    def start_at_marginal(self, train: pd.DataFrame, val: pd.DataFrame | None = None) -> None:
        """Initialize unfitted nodes from the data, without any optimizer step.

        This is the first step of a fit: it sets ranges, scalings and marginal distributions.

        Parameters
        ----------
        train
            The training rows.
        val
            Validation rows, which an inferred support must also admit.

        Raises
        ------
        TramlabError
            If the data is invalid.
        """
        for node_fit in FitPreparation(
            self.spec, self._select_nodes(), train, val
        ).make_node_fits():
            node_fit.certificate = node_fit.node.certificate
            node_fit.commit_to_node()

    def supports(self) -> pd.DataFrame:
        """Return the support of each fitted continuous node.

        Returns
        -------
        Indexed by node, with the `support` and a `note` on its point masses and warp.
        """
        fitted_nodes = (node for node in self._select_nodes() if node.encoder)
        reports = {
            node.name: node.fitted_encoder.outcome.describe_support() for node in fitted_nodes
        }
        continuous = {name: report for name, report in reports.items() if report.support}
        index = pd.Index(continuous, name="node")
        return pd.DataFrame(list(continuous.values()), index, ["support", "note"], dtype=object)

    @disable_autocast
    def node_log_prob(
        self, df: pd.DataFrame, nodes: Sequence[str] | None = None
    ) -> dict[str, Tensor]:
        """Compute each node's log-density of each row, differentiable in the parameters.

        Parameters
        ----------
        df
            The rows, with a column for each selected node and each of its parents.
        nodes
            The names of the nodes to evaluate. None selects all.

        Returns
        -------
        A tensor of shape (row_count,) for each node.

        Raises
        ------
        TramlabError
            If a node is not fitted, or `df` is invalid or outside a declared support.
        """
        selected_nodes = self._select_nodes(nodes)
        columns = read_query_columns(self.spec, selected_nodes, df)
        return {node.name: density.compute_log_density([node], columns) for node in selected_nodes}

    @disable_autocast
    def log_prob(self, df: pd.DataFrame) -> Tensor:
        """Compute the joint log-density of each row, differentiable in the parameters.

        Parameters
        ----------
        df
            The rows, with a column for each node.

        Returns
        -------
        The log-densities, of shape (row_count,).

        Raises
        ------
        TramlabError
            If a node is not fitted, or `df` is invalid or outside a declared support.
        """
        selected_nodes = self._select_nodes()
        return density.compute_log_density(
            selected_nodes, read_query_columns(self.spec, selected_nodes, df)
        )

    @disable_autocast
    def nll(self, df: pd.DataFrame, nodes: Sequence[str] | None = None) -> dict[str, float]:
        """Compute each node's mean negative log-likelihood.

        Parameters
        ----------
        df
            The rows, with a column for each selected node and each of its parents.
        nodes
            The names of the nodes to evaluate. None selects all.

        Returns
        -------
        The mean NLL in nats, by node.

        Raises
        ------
        TramlabError
            If a node is not fitted, or `df` is invalid or outside a declared support.
        """
        selected_nodes = self._select_nodes(nodes)
        columns = read_query_columns(self.spec, selected_nodes, df)
        return {node.name: density.compute_mean_nll(node, columns) for node in selected_nodes}

    @disable_autocast
    def ls_coefficients(self) -> pd.DataFrame:
        """Return the linear-shift coefficients in the units of the data, with Wald inference.

        Returns
        -------
        One row per coefficient, with `node`, `parent`, `level`, `estimate`, `std_error`, `z`,
        `p_value`, `ci_low`, `ci_high`, `odds_ratio` and `note`. Where a value is missing, `note`
        gives the reason.
        """
        return effects.build_coefficient_table(self._select_nodes())

    @disable_autocast
    def shift_curve(self, node: str, parent: str | Sequence[str], values: Any) -> np.ndarray:
        """Evaluate a `CS` term's contribution to a node's shift, up to a constant.

        Parameters
        ----------
        node
            The name of the node.
        parent
            The term's parent, or the list of its parents for a joint term.
        values
            The parent's values, or a DataFrame of the parents for a joint term.

        Returns
        -------
        The shifts, of shape (value_count,).

        Raises
        ------
        TramlabError
            If the node is not fitted, has no such term, or `values` is invalid.
        """
        (module,) = self._select_nodes([node])
        return effects.compute_shift_curve(self.spec, module, parent, values)

    @disable_autocast
    def sample(
        self,
        n: int | None = None,
        do: Mapping[str, Any] | None = None,
        u: pd.DataFrame | None = None,
        seed: int | None = None,
    ) -> pd.DataFrame:
        """Draw `n` rows, or transform the latents `u` into rows.

        Parameters
        ----------
        n
            The number of rows. Required unless `u` is given.
        do
            Interventions: maps a node to one value, or to one value per row.
        u
            Latents with a column per node, as from `abduct`. With `do`, the result is
            counterfactual.
        seed
            Seeds the latents. Calls with the same seed give paired samples.

        Returns
        -------
        One column per node.

        Raises
        ------
        TramlabError
            If a node is not fitted, an argument is invalid, or `u` looks like observed data.
        """
        if u is None:
            return sampling.sample_rows(
                self.spec, self._ordered_nodes, n, do or {}, _make_query_rng(seed)
            )
        if n not in (None, len(u)):
            raise TramlabError(f"n={n!r} does not match the {len(u)} rows of u. Omit n.")
        return sampling.transform_latents(self.spec, self._ordered_nodes, u, do or {})

    @disable_autocast
    def abduct(self, df: pd.DataFrame, seed: int | None = None) -> pd.DataFrame:
        """Compute the latents that generate the rows of `df`.

        Where a value corresponds to an interval of latents, one is drawn from that interval.

        Parameters
        ----------
        df
            The rows, with a column for each node.
        seed
            Seeds the draws from intervals.

        Returns
        -------
        The float64 latents, with the index of `df` and one column per node.

        Raises
        ------
        TramlabError
            If a node is not fitted, or `df` is invalid or outside a declared support.
        """
        return sampling.abduct_latents(self.spec, self._ordered_nodes, df, _make_query_rng(seed))

    @disable_autocast
    def pmf(self, df: pd.DataFrame, node: str, do: Mapping[str, Any] | None = None) -> np.ndarray:
        """Compute a node's class probabilities, given each row and an intervention.

        Parameters
        ----------
        df
            The rows to condition on.
        node
            The name of an ordinal or nominal node.
        do
            Interventions, as in `sample`. Mediators between them and `node` are integrated out.

        Returns
        -------
        The probabilities, of shape (row_count, level_count).

        Raises
        ------
        TramlabError
            If `node` is continuous or not fitted, or `df` or `do` is invalid.
        """
        (target,) = validate_node_names(self.spec, [node], "pmf")
        return probabilities.compute_pmf(self.spec, self._ordered_nodes, df, target, do or {})

    def save(self, path: str | Path) -> None:
        """Write the spec, the weights, the scalings and the history to one safetensors file.

        Parameters
        ----------
        path
            The file to write. An existing model is replaced atomically.

        Raises
        ------
        TramlabError
            If `path` exists and is not a tramlab model.
        """
        storage.write_model(
            Path(path), storage.StoredModel(self.spec, self.state_dict(), self.history)
        )

    @classmethod
    @torch.inference_mode(False)
    def load(cls, path: str | Path, device: str | torch.device = "cpu") -> Self:
        """Read a saved flow. The file holds only data, so loading executes no code.

        Parameters
        ----------
        path
            A file that `save` wrote.
        device
            The torch device for the weights.

        Returns
        -------
        The flow, with its history.

        Raises
        ------
        TramlabError
            If the file is corrupt, is not a model, or has a newer format version.
        """
        with storage.open_model(Path(path)) as stored:
            flow = cls(stored.spec)
            flow.load_state_dict(stored.state, assign=True)
            flow.history = stored.history
        if any(weights.dtype not in SUPPORTED_DTYPES for weights in flow.parameters()):
            flow.float()
        flow._move_to_device(device)
        return flow


def _warn_if_unreliable(result: FitResult) -> FitResult:
    """Return `result`, after warning at the fit's call site about each node that has a reason."""
    if reasons := [f"Node {name!r} {node.reason}" for name, node in result.items() if node.reason]:
        warnings.warn("\n".join(reasons), FitWarning, stacklevel=4)
    return result


def _make_module_key(name: str) -> str:
    """Return a `ModuleDict` key for `name` that has no dot and shadows no module attribute."""
    return "node_" + quote(name, safe="").replace(".", "%2E")


def _validate_seed(seed: int | None) -> int:
    """Return `seed` as a non-negative int, or a random seed for None."""
    if seed is None:
        return int(np.random.default_rng().integers(2**32))
    if not isinstance(seed, Integral) or seed < 0:
        raise TramlabError(f"seed must be a non-negative integer, got {seed!r}.")
    return int(seed)


def _make_query_rng(seed: int | None) -> np.random.Generator:
    """Return a generator on the query stream for `seed`, or an unseeded one for None."""
    return np.random.default_rng(None if seed is None else (_validate_seed(seed), _QUERY_STREAM))
