"""SOAP (Vyas et al. 2024) for fused stacks of small networks."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Annotated, NamedTuple

import numpy as np
import torch
from annotated_types import Gt
from torch import Tensor

from tramlab import Batch, LogUniform, Problem, Status, Stepper, Uniform

from .elementwise import Adam, AdamState
from .fields import AverageFraction, DecayRate, EpochCount

# Rotating a layer with more inputs or outputs than this costs more than the steps that it saves.
_MAX_ROTATED_WIDTH = 60
_WIDE_LAYER_LR_FACTOR = 0.4  # Below 1, since many weights of a wide layer move together.
# All coefficients of a free intercept must often grow far. Rotated, they would share one step.
_FREE_INTERCEPT_LR_FACTOR = 2.0

_WARMUP_STEPS = 5  # The learning rate rises while the statistics cover only a few batches.
# Relative to the largest moment. Rounding must not decide between equal eigenvalues.
_DIAGONAL_JITTER = 6e-6
_MIN_MOMENT = 1e-25  # Keeps the statistics of dead ReLU units from becoming slow subnormals.


@dataclass(frozen=True, kw_only=True)
class EigenAdam(Adam):
    """Adam in the eigenbasis of each layer's gradient statistics.

    A layer's weights `w` and gradient `g` have the shape (outputs, 1 + inputs), with the bias in
    the first column. At step `t`, counted from 1:

        A <- decay * A + g g'
        B <- decay * B + g' g
        w <- w - lr * min(1, t / 5) * L adam(L' g R) R'

    `adam` is the bias-corrected direction of `Adam`. `L` and `R` are the eigenvectors of `A` and
    `B`. They are recomputed at steps 1, 2, 4, ..., until the interval reaches `refresh`, and Adam's
    moments are then rotated into the new bases.

    This is the rule of `soap` at little more than Adam's cost: all layers of all nodes are padded
    to one shape, and rotated at once. A layer with more than 60 inputs or outputs gets unrotated
    Adam at `0.4 * lr`, and a free intercept gets it at `2 * lr`.

    The inherited settings of the training loop are documented on `MinibatchOptimizer`.

    Parameters
    ----------
    lr
        Learning rate.
    epochs
        Maximum number of passes over the training rows.
    average
        Final fraction of the steps over which the returned weights are averaged.
    beta1, beta2
        Decay rates of Adam's first and second moments.
    eps
        Constant in the denominator that prevents division by zero.
    refresh
        Maximum number of steps between eigendecompositions.
    decay
        Decay rate of `A` and `B`.
    weight_decay
        Decoupled weight decay: each step first multiplies `w` by `1 - lr * weight_decay`.

    Examples
    --------
    >>> from tramlab import CausalFlowDAG
    >>> from tramlab_missions.synthetic import Vaca
    >>> from tramlab_plugins import EigenAdam
    >>> flow, train = CausalFlowDAG(Vaca().spec()), Vaca().split().train
    >>> result = flow.fit(train, optimizer=EigenAdam(refresh=5, epochs=10))
    >>> result["x3"].nll < 1.5  # The true NLL is 1.42.
    True
    """

    lr: Annotated[float, Gt(0), LogUniform(3e-3, 0.3)] = 0.07
    epochs: EpochCount = 100
    average: AverageFraction = 0.2
    beta1: Annotated[DecayRate, Uniform(0.5, 0.95)] = 0.8
    beta2: Annotated[DecayRate, Uniform(0.9, 0.999)] = 0.975
    eps: Annotated[float, Gt(0)] = 1e-6
    refresh: Annotated[int, Gt(0), LogUniform(3, 50)] = 10
    decay: Annotated[DecayRate, Uniform(0.7, 0.99)] = 0.94

    def start(self, problem: Problem) -> Stepper:
        return _EigenAdamStepper(problem, self)


class _PaddedLayout(NamedTuple):
    """Index maps between a node's flat weights and its rotated layers, padded to one shape."""

    shape: tuple[int, ...]  # (layer_count, outputs, 1 + inputs)
    gather_indices: Tensor  # For each padded entry, its index in the flat weights.
    mask: Tensor  # For each padded entry, 1 if it is a weight and 0 if it is padding.
    padded_indices: Tensor  # The padded entries that are weights.
    flat_indices: Tensor  # Their indices in the flat weights, in ascending order.


@lru_cache(maxsize=64)
@torch.inference_mode(False)
def _build_padded_layout(
    layers: tuple[tuple[int, int, bool], ...], device: torch.device
) -> _PaddedLayout:
    """Return the index maps for `layers`, each given as `(outputs, inputs, has_bias)`.

    A layer without inputs, or wider than `_MAX_ROTATED_WIDTH`, is left out.
    """
    blocks, offset = [], 0
    for outputs, inputs, has_bias in layers:
        weight_indices = offset + np.arange(outputs * inputs).reshape(outputs, inputs)
        offset += weight_indices.size
        bias_indices = offset + np.arange(outputs) if has_bias else np.full(outputs, -1)
        offset += outputs * has_bias
        if inputs and max(outputs, inputs) <= _MAX_ROTATED_WIDTH:
            blocks.append(np.column_stack((bias_indices, weight_indices)))
    block_shape = np.max([(1, 1), *(block.shape for block in blocks)], 0)
    index_table = np.full((len(blocks), *block_shape), -1)
    for padded, block in zip(index_table, blocks):
        padded[: len(block), : block.shape[1]] = block
    indices = torch.tensor(index_table.ravel(), device=device)
    flat_indices, padded_indices = indices.sort()
    is_weight = flat_indices >= 0
    return _PaddedLayout(
        shape=index_table.shape,
        gather_indices=indices.clamp_min(0),
        mask=(indices >= 0).float(),
        padded_indices=padded_indices[is_weight],
        flat_indices=flat_indices[is_weight],
    )


class _Eigenbasis:
    """A decayed sum of outer products (`moment`) and its eigenvectors (`basis`).

    Both have the shape (block_count, width, width), with one block for each layer of each node.
    """

    def __init__(self, block_count: int, width: int, like: Tensor) -> None:
        identity = torch.eye(width).to(like)
        self.moment = like.new_zeros(block_count, width, width)
        self.basis = identity.repeat(block_count, 1, 1)
        self._jitter = identity * _DIAGONAL_JITTER * torch.arange(1, width + 1).to(like)

    def recompute_basis(self) -> Tensor:
        """Set `basis` to the eigenvectors of `moment`, and return the rotation from the old one."""
        moment = self.moment.nan_to_num_(0, 0, 0).add_(_MIN_MOMENT)
        scaled = moment / moment.amax((1, 2), keepdim=True)
        old_basis = self.basis
        self.basis = torch.linalg.eigh(scaled.add_(self._jitter)).eigenvectors
        return torch.bmm(self.basis.mT, old_basis)


class _EigenAdamStepper(Stepper):
    """Holds the eigenbases, and Adam's moments for the rotated and the unrotated weights."""

    def __init__(self, problem: Problem, recipe: EigenAdam) -> None:
        super().__init__(problem)
        weights = problem.weights
        self.recipe = recipe
        self.count = 0
        self.next_refresh = 1
        self.layout = _build_padded_layout(tuple(problem.architecture.layers), weights.device)
        layer_count, outputs, inputs = self.layout.shape
        block_count = len(weights) * layer_count
        self.left = _Eigenbasis(block_count, outputs, weights)
        self.right = _Eigenbasis(block_count, inputs, weights)
        shape = (block_count, outputs, inputs)
        self.rotated_state = AdamState(weights.new_zeros(shape), weights.new_zeros(shape))
        self.lr_factors = torch.full_like(weights[:1], _WIDE_LAYER_LR_FACTOR)
        self.lr_factors[:, problem.architecture.intercept_bias_slice] = _FREE_INTERCEPT_LR_FACTOR
        self.unrotated_state: AdamState | None = None
        if len(self.layout.flat_indices) < weights.shape[1]:
            self.unrotated_state = AdamState(torch.zeros_like(weights), torch.zeros_like(weights))

    def step(self, batch: Batch) -> Status:
        """Update the narrow layers by rotated Adam on `batch`, and all other weights by Adam."""
        problem, recipe, layout = self.problem, self.recipe, self.layout
        self.count += 1
        gradient = problem.gradient(batch)
        padded = gradient.index_select(1, layout.gather_indices).mul_(layout.mask)
        blocks, factor = self._compute_rotated_direction(padded.view_as(self.rotated_state.mu))
        direction = blocks.view_as(padded).index_select(1, layout.padded_indices)
        if self.unrotated_state is not None:
            flat, _ = recipe.direction(gradient, self.unrotated_state, self.count)
            direction = flat.mul_(self.lr_factors).index_copy_(1, layout.flat_indices, direction)
        recipe.move(problem, direction, factor * min(1, self.count / _WARMUP_STEPS))
        return Status.RUNNING

    def keep(self, nodes: Tensor) -> None:
        """Restrict the state to the stack indices `nodes`."""
        layer_count = self.layout.shape[0]
        layer_indices = torch.arange(layer_count, device=nodes.device)
        blocks = (nodes[:, None] * layer_count + layer_indices).view(-1)
        for side in (self.left, self.right):
            side.moment, side.basis = side.moment[blocks], side.basis[blocks]
        self.rotated_state = AdamState(*(moment[blocks] for moment in self.rotated_state))
        if self.unrotated_state is not None:
            self.unrotated_state = AdamState(*(moment[nodes] for moment in self.unrotated_state))

    def _compute_rotated_direction(self, gradient: Tensor) -> tuple[Tensor, float]:
        """Add `gradient` to the statistics, and return `L adam(L' g R) R'` and Adam's factor.

        `gradient` and the direction have the shape (block_count, outputs, 1 + inputs).
        """
        left, right, recipe = self.left, self.right, self.recipe
        left.moment.baddbmm_(gradient, gradient.mT, beta=recipe.decay)
        right.moment.baddbmm_(gradient.mT, gradient, beta=recipe.decay)
        if self.count == self.next_refresh:
            self._refresh_bases()
        rotated = torch.bmm(left.basis.mT, torch.bmm(gradient, right.basis))
        direction, factor = recipe.direction(rotated, self.rotated_state, self.count)
        return torch.bmm(left.basis, torch.bmm(direction, right.basis.mT)), factor

    def _refresh_bases(self) -> None:
        """Recompute both eigenbases, rotate Adam's moments into them, and schedule the next time.

        The second moment is rotated as if its entries were independent.
        """
        self.next_refresh += min(self.count, self.recipe.refresh)
        left, right = self.left.recompute_basis(), self.right.recompute_basis().mT
        mu, nu = self.rotated_state
        self.rotated_state = AdamState(left @ mu @ right, left.square_() @ nu @ right.square_())
