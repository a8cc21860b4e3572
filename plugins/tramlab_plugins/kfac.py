"""K-FAC (Martens and Grosse 2015) on the Gauss-Newton matrix."""

import math
from dataclasses import dataclass
from typing import Annotated, ClassVar, NamedTuple

import torch
from annotated_types import Gt
from torch import Tensor

from tramlab import Batch, Choice, LogUniform, MinibatchOptimizer, Problem, Status, Stepper, Uniform

from .fields import AverageFraction, DecayRate

_EXTRA_REFRESH_STEP = 3  # The curvature changes fastest at the start.


@dataclass(frozen=True, kw_only=True)
class KFAC(MinibatchOptimizer):
    """Kronecker-factored approximate curvature (Martens and Grosse 2015), with a trust region.

    A layer's gradient `g` has the shape (outputs, inputs). `A`, of shape (inputs, inputs), is the
    second moment of its inputs, and `G`, of shape (outputs, outputs), that of its output gradients.
    Both start at the first batch's values. Every `refresh` steps, and once more after 3 steps:

        A <- decay * A + (1 - decay) * A_batch
        G <- decay * G + (1 - decay) * G_batch

    Each step updates the weights `w`, with the inner product taken over all layers of the node:

        n = (G + sqrt(damping) I)^-1 g (A + sqrt(damping) I)^-1
        mu <- momentum * mu + min(lr, sqrt(trust / |<g, n>|)) * n
        w <- w - mu

    The inherited settings of the training loop are documented on `MinibatchOptimizer`.

    Parameters
    ----------
    epochs
        Maximum number of passes over the training rows.
    freeze_patience
        Number of epochs without improvement after which a node stops, or None for no limit.
    lr
        Learning rate.
    average
        Final fraction of the steps over which the returned weights are averaged.
    damping
        Tikhonov damping. Its square root is added to the diagonal of each factor.
    momentum
        Decay rate of `mu`.
    trust
        Bound on the squared norm of a node's step before momentum, in the damped curvature metric.
    refresh
        Number of steps between updates of `A`, `G` and their inverses.
    decay
        Decay rate of `A` and `G` per update.

    Examples
    --------
    >>> from tramlab import CausalFlowDAG
    >>> from tramlab_missions.synthetic import Vaca
    >>> from tramlab_plugins import KFAC
    >>> flow, train = CausalFlowDAG(Vaca().spec()), Vaca().split().train
    >>> result = flow.fit(train, optimizer=KFAC(damping=0.01, epochs=10))
    >>> result["x3"].nll < 1.5  # The true NLL is 1.42.
    True
    """

    fusable: ClassVar[bool] = True
    needs_autograd: ClassVar[bool] = False

    epochs: Annotated[int, Gt(0), LogUniform(5, 200)] = 100
    freeze_patience: Annotated[Annotated[int, Gt(0)] | None, Choice(None, 3, 6, 15)] = 15
    lr: Annotated[float, Gt(0), LogUniform(0.02, 1.0)] = 0.4
    average: AverageFraction = 0.3
    damping: Annotated[float, Gt(0), LogUniform(1e-5, 0.1)] = 1e-2
    momentum: Annotated[DecayRate, Uniform(0.0, 0.9)] = 0.5
    trust: Annotated[float, Gt(0), LogUniform(1e-3, 0.5)] = 0.03
    refresh: Annotated[int, Gt(0), LogUniform(2, 40)] = 10
    decay: Annotated[DecayRate, Uniform(0.0, 0.9)] = 0.5

    def start(self, problem: Problem) -> Stepper:
        return _KFACStepper(problem, self)


class _KroneckerFactor:
    """A factor's moving average and its damped inverse, of shape (node_count, width, width)."""

    def __init__(self, initial: Tensor, recipe: KFAC) -> None:
        self.recipe = recipe
        self.identity = torch.eye(initial.shape[1], dtype=initial.dtype, device=initial.device)
        self.mean = _replace_non_finite(initial, self.identity)
        self.inverse = _replace_non_finite(self._compute_damped_inverse(), self.identity)

    def add_estimate(self, estimate: Tensor) -> None:
        """Average in a batch's `estimate`, which is overwritten, and recompute the inverse.

        A node whose result is not finite keeps its previous value.
        """
        self.mean = _replace_non_finite(estimate.lerp_(self.mean, self.recipe.decay), self.mean)
        self.inverse = _replace_non_finite(self._compute_damped_inverse(), self.inverse)

    def select_nodes(self, nodes: Tensor) -> None:
        """Restrict the average and the inverse to the stack indices `nodes`."""
        self.mean = self.mean[nodes]
        self.inverse = self.inverse[nodes]

    def _compute_damped_inverse(self) -> Tensor:
        """Return `(mean + sqrt(damping) * I)^-1` for each node. Singular input does not raise."""
        damped = torch.add(self.mean, self.identity, alpha=self.recipe.damping**0.5)
        return torch.linalg.inv_ex(damped).inverse


class _LayerFactors(NamedTuple):
    """The two Kronecker factors of one layer."""

    inputs: _KroneckerFactor  # A
    outputs: _KroneckerFactor  # G


class _KFACStepper(Stepper):
    """Holds the step count, the momentum and each layer's Kronecker factors for one stack."""

    def __init__(self, problem: Problem, recipe: KFAC) -> None:
        super().__init__(problem)
        self.recipe = recipe
        self.count = 0
        self.mu = torch.zeros_like(problem.weights)
        self.layers: list[_LayerFactors] = []

    def step(self, batch: Batch) -> Status:
        """Take one preconditioned step on `batch`, after refreshing the factors if that is due."""
        problem, recipe = self.problem, self.recipe
        if self.count % recipe.refresh == 0 or self.count == _EXTRA_REFRESH_STEP:
            self._refresh_factors(batch)
        self.count += 1
        gradient = problem.gradient(batch)
        natural_gradient = self._precondition_gradient(gradient)
        squared_norm = gradient.mul_(natural_gradient).sum(1, keepdim=True).abs_()
        max_step_size = squared_norm.div_(recipe.trust).rsqrt_()
        step_size = torch.minimum(max_step_size, problem.learning_rate)
        self.mu.mul_(recipe.momentum).addcmul_(natural_gradient, step_size)
        problem.weights.sub_(self.mu)
        return Status.RUNNING

    def keep(self, nodes: Tensor) -> None:
        """Restrict the state to the stack indices `nodes`."""
        self.mu = self.mu[nodes]
        for layer in self.layers:
            layer.inputs.select_nodes(nodes)
            layer.outputs.select_nodes(nodes)

    def _refresh_factors(self, batch: Batch) -> None:
        """Update each layer's factors with their values on `batch`. The first call creates them."""
        self.curvature = self.problem.curvature(batch)
        estimates = self.curvature.factors()
        if not self.layers:
            self.layers = [
                _LayerFactors(_KroneckerFactor(a, self.recipe), _KroneckerFactor(g, self.recipe))
                for a, g in estimates
            ]
            return
        for layer, (a, g) in zip(self.layers, estimates):
            layer.inputs.add_estimate(a)
            layer.outputs.add_estimate(g)

    def _precondition_gradient(self, gradient: Tensor) -> Tensor:
        """Return the damped `G^-1 g A^-1` of every layer, flattened to (node_count, size)."""
        matrices = [
            torch.bmm(layer.outputs.inverse, torch.bmm(matrix, layer.inputs.inverse))
            for matrix, layer in zip(self.curvature.to_matrices(gradient), self.layers)
        ]
        return self.curvature.to_flat(matrices)


def _replace_non_finite(matrices: Tensor, fallback: Tensor) -> Tensor:
    """Return `matrices`, with `fallback` for each node whose matrix is not finite.

    The check is per node, so that one node's overflow does not affect the others.
    """
    if math.isfinite(matrices.sum().item()):
        return matrices
    is_finite = matrices.sum((1, 2), keepdim=True).isfinite()
    return torch.where(is_finite, matrices, fallback)
