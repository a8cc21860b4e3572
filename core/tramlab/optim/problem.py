"""The optimization problem: the weights, data and likelihood of a stack of similar nodes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..data.batches import Batch
from ..data.memory import get_tile_row_count
from ..errors import UnsupportedError
from ..model.architecture import Architecture
from ..model.likelihood import ForwardPass, LossAccumulator, compute_mean_nll
from ..model.outcomes import Outcome
from ..model.tensor_ops import get_constant
from ..model.terms import Term
from ..results import Work
from .autograd_work import DerivativeCounter, get_vmap_size, is_transformed, is_vmapped
from .convex import ConvexForm, InputBlock, Point
from .coordinates import find_network_blocks, from_convex, lift_increments, to_convex
from .curvature import Curvature
from .logits import LogitData

_NO_LOGITS_MESSAGE = "Node {!r} has no logits: they need levels, 'ci' edges and main_effects=True."


@dataclass(frozen=True)
class NodeInfo:
    """The properties of a node that a recipe can use to plan its stages.

    Attributes
    ----------
    name
        The node's name.
    kind
        The type of its likelihood. A nominal node is "ordinal".
    edges
        The roles of its terms, among "ls", "cs" and "ci".
    has_convex_form
        Whether `Problem.convex_point` applies. Without main effects, it is False for a spline, and
        for networks whose activation is not ReLU.
    size
        The number of weights.
    rows
        The number of training rows.
    has_validation
        Whether the fit was given validation rows.
    fitted
        Whether it continues from the weights of an earlier fit.
    graph
        The names of all nodes of the DAG.
    terms
        Its terms.
    options
        The names of the settings that the call of `fit` overrides.
    has_main_effects
        Whether `Problem.commit` stores a convex fit beside the networks, instead of in them.
    has_trained_networks
        Whether an earlier fit has trained its networks, which a convex fit would discard.
    cell_count
        The number of combinations of the levels of its networks' parents. It is infinite if one of
        them is numeric.
    level_count
        The number of its levels, or 0 for a continuous node.
    is_nominal
        Whether its levels have no order.
    is_spline
        Whether its transform is a spline. Its convex form then has a Bernstein polynomial instead,
        which `Problem.commit` interpolates.
    """

    name: str
    kind: Literal["continuous", "ordinal"]
    edges: frozenset[str]
    has_convex_form: bool
    size: int
    rows: int
    has_validation: bool
    fitted: bool
    graph: frozenset[str]
    terms: tuple[Term, ...] = ()
    options: frozenset[str] = frozenset()
    has_main_effects: bool = False
    has_trained_networks: bool = False
    cell_count: float = math.inf
    level_count: int = 0
    is_nominal: bool = False
    is_spline: bool = False

    @property
    def classical(self) -> bool:
        """Whether all terms are linear shifts."""
        return self.edges <= {"ls"}

    @property
    def family(self) -> Literal["classical", "ci", "cs"]:
        """The node's most general edge type, or "classical" if it has only linear shifts."""
        if self.classical:
            return "classical"
        return "ci" if "ci" in self.edges else "cs"

    @property
    def has_logit_effects(self) -> bool:
        """Whether `Problem.make_logit_data` applies: it has levels, `ci` edges and main effects."""
        return self.has_main_effects and self.level_count > 0 and "ci" in self.edges

    @property
    def additive(self) -> bool:
        """Whether every term is a shift with a single parent, either linear or a curve."""
        return "ci" not in self.edges and all(len(term.parents) == 1 for term in self.terms)


class CachedLoss(NamedTuple):
    """The last loss computed on all training rows, with the weights at which it is valid."""

    weights: Tensor
    loss: Tensor
    point: Point | None = None
    precision: np.ndarray | None = None  # As passed to `Problem.commit`.

    def is_valid_for(self, weights: Tensor) -> bool:
        """Return whether `weights` equal the cached weights."""
        return torch.equal(self.weights, weights)


class Problem:
    """The weights, training data and loss of a stack of nodes, as an optimizer receives them.

    Tensors have a leading node axis, of length 1 unless the optimizer is fusable. Losses are mean
    NLLs. The training loop constructs the problem.

    Parameters
    ----------
    nodes
        The properties of each node.
    outcomes
        The fitted outcome of each node.
    architecture
        The padded layout of the weights.
    weights
        The weights, of shape (node_count, size). A stepper updates them in place.
    train
        All training rows.
    offsets
        Added to the head's mean loss to give the NLL in data units, of shape (node_count,).
    seed
        Seeds `generator`.

    Attributes
    ----------
    learning_rate
        The scheduled learning rate, of shape (node_count, 1).
    grad
        The buffer that `gradient` fills, of shape (node_count, size).
    work
        Counts the rows that the model has processed. `work.declare` adds a plugin's own work.
    """

    def __init__(
        self,
        *,
        nodes: list[NodeInfo],
        outcomes: list[Outcome],
        architecture: Architecture,
        weights: Tensor,
        train: Batch,
        offsets: Tensor,
        seed: int,
    ) -> None:
        self.nodes = nodes
        self.train = train
        self.offsets = offsets
        self.seed = seed
        self.work = Work()
        self.learning_rate = weights.new_ones(len(nodes), 1)
        self._outcomes = outcomes
        self._bind_weights(architecture, weights)

    def _bind_weights(self, architecture: Architecture, weights: Tensor) -> None:
        """Set `architecture` and `weights`, and reset the views, buffers and cached loss."""
        self.architecture = architecture
        self.weights = weights
        self.grad = torch.zeros_like(weights)
        self._views = architecture.make_views(weights)
        self._tile_row_count = get_tile_row_count(
            len(weights) * architecture.footprint, weights.device
        )
        self._cached_loss: CachedLoss | None = None

    def _get_valid_cache(self) -> CachedLoss | None:
        """Return the cached loss if the weights have not changed since, or else None."""
        cached = self._cached_loss
        return cached if cached and cached.is_valid_for(self.weights) else None

    def _on_batch_evaluated(self, batch: Batch, head_inputs: list[Tensor]) -> None:
        """Receive the `head_inputs` of each tile of a differentiated `batch`. For subclasses."""

    @cached_property
    def generator(self) -> torch.Generator:
        """A CPU generator for this node, seeded by the fit's seed and the node's name."""
        return torch.Generator().manual_seed(self.seed)

    @property
    def parameters(self) -> dict[str, Tensor]:
        """A single node's matrices and biases by name, as views of `weights`."""
        return self.unflatten(self.weights)

    def unflatten(self, flat: Tensor) -> dict[str, Tensor]:
        """Split a flat vector into views with the names and shapes of `parameters`.

        Parameters
        ----------
        flat
            Any tensor of shape (1, size).

        Returns
        -------
        The views by name.
        """
        return dict(self.architecture.iter_named_parameters(flat))

    def loss(self, batch: Batch | None = None) -> Tensor:
        """Compute each node's mean NLL. The result for all training rows is cached.

        Parameters
        ----------
        batch
            The rows to evaluate. None selects all training rows.

        Returns
        -------
        The NLLs, as float64 of shape (node_count,).
        """
        batch = batch or self.train
        if batch is self.train and (cached := self._get_valid_cache()):
            return cached.loss
        self.work.forward_rows += batch.rows
        return self._cache_loss(
            batch, compute_mean_nll(self.architecture, self._views, batch) + self.offsets
        )

    def _cache_loss(self, batch: Batch, loss: Tensor) -> Tensor:
        """Return `loss`, and cache it if `batch` is the whole training set."""
        if batch is self.train:
            self._cached_loss = CachedLoss(self.weights.clone(), loss)
        return loss

    def _accumulate_gradient(self, batch: Batch) -> list[Tensor]:
        """Write the mean gradient on `batch` to `grad`, and return each tile's head inputs."""
        head_inputs: list[Tensor] = []
        for tile in batch.split(self._tile_row_count):
            forward = ForwardPass(self.architecture, self._views, tile)
            if head_inputs:
                self.grad.add_(forward.compute_gradient())
            else:
                forward.compute_gradient(out=self.grad)
            head_inputs.append(forward.head_inputs)
        row_count = batch.rows
        self.grad.div_(get_constant(self.grad, float, row_count))
        self.work.forward_rows += row_count
        self.work.backward_rows += row_count
        self._on_batch_evaluated(batch, head_inputs)
        return head_inputs

    def gradient(self, batch: Batch | None = None) -> Tensor:
        """Compute the gradient of each node's mean NLL, without autograd.

        Parameters
        ----------
        batch
            The rows to evaluate. None selects all training rows.

        Returns
        -------
        The buffer `grad`, of shape (node_count, size). The next call overwrites it.
        """
        self._accumulate_gradient(batch or self.train)
        return self.grad

    def loss_and_gradient(self, batch: Batch | None = None) -> tuple[Tensor, Tensor]:
        """Compute `loss` and `gradient` in one pass.

        Parameters
        ----------
        batch
            The rows to evaluate. None selects all training rows.

        Returns
        -------
        The float64 NLLs, of shape (node_count,), and the buffer `grad`.
        """
        batch = batch or self.train
        accumulator = LossAccumulator(self.architecture.transform.head)
        for head_inputs in self._accumulate_gradient(batch):
            accumulator.add_batch(head_inputs)
        return self._cache_loss(batch, accumulator.compute_mean().add_(self.offsets)), self.grad

    def differentiable_loss(self, weights: Tensor, batch: Batch | None = None) -> Tensor:
        """Compute each node's mean NLL with an autograd graph that can be differentiated twice.

        The transforms of `torch.func` apply, and `work` counts each element of a `vmap`.

        Parameters
        ----------
        weights
            The weights at which to evaluate, of shape (node_count, size).
        batch
            The rows to evaluate. None selects all training rows.

        Returns
        -------
        The NLLs, of shape (node_count,), in the dtype of `weights`.
        """
        batch = batch or self.train
        self.work.forward_rows += batch.rows * get_vmap_size(weights)
        counter = DerivativeCounter(self.work, batch.rows)

        def compute_loss(weights: Tensor) -> tuple[Tensor, Tensor]:
            forward = ForwardPass(self.architecture, self.architecture.make_views(weights), batch)
            loss = forward.compute_row_nll().mean(1) + self.offsets.to(weights.dtype)
            return loss, forward.head_inputs

        with torch.enable_grad():
            if is_transformed(weights):
                # `vjp` sets `requires_grad`, which turns off kernels that transforms cannot run.
                loss, _, head_inputs = torch.func.vjp(
                    compute_loss, counter.attach_to(weights), has_aux=True
                )
            else:
                loss, head_inputs = compute_loss(weights)
                if head_inputs.requires_grad:
                    head_inputs.register_hook(counter.count_backward_pass)
        if not is_vmapped(weights):
            self._on_batch_evaluated(batch, [head_inputs.detach()])
        return loss

    def curvature(self, batch: Batch | None = None) -> Curvature:
        """Prepare the Gauss-Newton curvature at the current weights.

        Parameters
        ----------
        batch
            The rows to evaluate. None selects all training rows. Memory grows with the number of
            rows, so keep it moderate.

        Returns
        -------
        The curvature, averaged over the rows.
        """
        batch = batch or self.train
        return Curvature(
            ForwardPass(self.architecture, self._views, batch, per_row=True), self.work
        )

    @property
    def input_blocks(self) -> list[InputBlock]:
        """The inputs of a single node's convex form, in consecutive blocks."""
        return find_network_blocks(self.architecture)

    @property
    def _convex_outcome(self) -> Outcome:
        """The outcome of a single node's convex form."""
        (outcome,) = self._outcomes
        return outcome

    def _make_convex_batch(self, stride: int) -> Batch:
        """Return every `stride`-th training row, with the inputs of `input_blocks`."""
        return self.train if stride == 1 else self.train.map(lambda tensor: tensor[..., ::stride])

    def _write_point(self, point: Point) -> None:
        """Change the node so that it computes the convex form at `point`."""
        from_convex(self.architecture, point.x, point.form.hinges, self.weights)

    def convex_point(self, max_rows: int | None = None) -> Point:
        """Build a single node's convex form in float64, at the current weights.

        Parameters
        ----------
        max_rows
            If given, the training rows are subsampled by a stride to at most this many.

        Returns
        -------
        The point. For a flexible node, its linear weights are zero.
        """
        stride = -(-self.train.rows // max_rows) if max_rows else 1
        form = ConvexForm(
            self._convex_outcome,
            self._make_convex_batch(stride).map(_to_contiguous_float64),
            self.offsets.item(),
            self.work,
            self.architecture.size,
        )
        return form.at(to_convex(self.architecture, self.weights, form.transform))

    def commit(self, point: Point, precision: np.ndarray | None = None) -> None:
        """Set the weights so that the node computes a convex form.

        A node with main effects stores the network parents' part there, and its networks then
        output zero. This replaces `train`, and earlier epochs are no longer candidates for
        `restore_best`. Any other node stores that part in its networks.

        Parameters
        ----------
        point
            The point of the convex form to write.
        precision
            If `point` is the penalized optimum of an additive node, the Hessian of the penalized
            mean NLL, of shape (coordinate_count, coordinate_count). It gives the `ls` weights
            standard errors, if the fit ends at `point`.
        """
        self._cached_loss = None
        self._write_point(point)
        if point.form.rows == self.train.rows and not self.nodes[0].is_spline:
            loss = torch.from_numpy(np.array([point.loss]))
            self._cached_loss = CachedLoss(self.weights.clone(), loss, point, precision)

    def make_logit_data(self) -> LogitData:
        """Collect a single node's training rows, for a fit of the logits of its levels.

        Returns
        -------
        The levels, the `ci` parents, and the shift at the current weights.

        Raises
        ------
        UnsupportedError
            Unless the node has levels, `ci` edges and main effects.
        """
        raise UnsupportedError(_NO_LOGITS_MESSAGE.format(self.nodes[0].name))

    def commit_logits(self, data: LogitData, tables: Sequence[np.ndarray]) -> None:
        """Set the cutpoints to those of a multinomial logit, and keep the shift.

        The logits are stored as main effects, and the intercept networks then output zero. This
        replaces `train`, and earlier epochs are no longer candidates for `restore_best`.

        Parameters
        ----------
        data
            The result of `make_logit_data`.
        tables
            For each of `data.parents`, its summand of the logits at each of its knots or levels, of
            shape (level_count, point_count).
        """
        raise UnsupportedError(_NO_LOGITS_MESSAGE.format(self.nodes[0].name))

    def lift(self) -> None:
        """Raise increments at their bound slightly, since softplus gives them no gradient there."""
        lift_increments(self.architecture, self.weights)


def _to_contiguous_float64(tensor: Tensor) -> Tensor:
    """Return `tensor` contiguous, and as float64 unless it holds integers."""
    return (tensor.double() if tensor.is_floating_point() else tensor).contiguous()
