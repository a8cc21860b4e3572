"""Optimizers from other libraries. Each is imported on first use, and none has weight decay.

In the update rules, `w` is one of a node's parameters in its natural shape, and `g` its gradient.
"""

from dataclasses import dataclass
from typing import Annotated, Any

import torch
from annotated_types import Ge, Gt, Lt
from torch import Tensor
lazy from pytorch_optimizer import SOAP as LibrarySOAP
lazy from pytorch_optimizer import SophiaH
lazy from schedulefree import AdamWScheduleFree

from tramlab import Batch, LogUniform, Problem, TorchOptimizer, Uniform

from .fields import AverageFraction, DecayRate, EpochCount

_SOPHIA_BETA2 = 0.9  # The diagonal is exact and rarely updated, so a short window suffices.


@dataclass(frozen=True, kw_only=True)
class Sophia(TorchOptimizer):
    """Clipped diagonal Newton steps (Liu et al. 2024), from pytorch-optimizer.

    A parameter `w` has the gradient `g` and the exact Gauss-Newton diagonal `d` on the batch:

        mu <- beta1 * mu + (1 - beta1) * g
        h <- 0.9 * h + 0.1 * d                 every `refresh` steps
        w <- w - lr * clamp(mu / max(h, 1e-12), -clip, clip)

    The inherited settings of the training loop are documented on `MinibatchOptimizer` and
    `TorchOptimizer`.

    Parameters
    ----------
    lr
        Learning rate.
    epochs
        Maximum number of passes over the training rows.
    average
        Final fraction of the steps over which the returned weights are averaged.
    clip
        Maximum change of a weight per step, relative to `lr`.
    beta1
        Decay rate of the momentum `mu`.
    refresh
        Number of steps between updates of `h`.

    Examples
    --------
    >>> from tramlab import CausalFlowDAG
    >>> from tramlab_missions.synthetic import Vaca
    >>> from tramlab_plugins import Sophia
    >>> flow, train = CausalFlowDAG(Vaca().spec()), Vaca().split().train
    >>> result = flow.fit(train, optimizer=Sophia(clip=0.5, epochs=10))
    >>> result["x3"].nll < 1.5  # The true NLL is 1.42.
    True
    """

    lr: Annotated[float, Gt(0), LogUniform(3e-3, 0.5)] = 0.08
    epochs: EpochCount = 100
    average: AverageFraction = 0.3
    clip: Annotated[float, Gt(0), LogUniform(0.03, 3.0)] = 0.5
    beta1: Annotated[DecayRate, Uniform(0.5, 0.97)] = 0.9
    refresh: Annotated[int, Gt(0), LogUniform(3, 30)] = 10

    def build(self, parameters: list[Tensor]) -> torch.optim.Optimizer:
        betas = (self.beta1, _SOPHIA_BETA2)
        return SophiaH(parameters, lr=self.lr, betas=betas, p=self.clip, update_period=self.refresh)

    def step_arguments(self, problem: Problem, batch: Batch, step: int) -> dict[str, Any]:
        if step % self.refresh:
            return {}
        diagonal = problem.curvature(batch).diagonal()
        return {"hessian": list(problem.unflatten(diagonal).values())}


@dataclass(frozen=True, kw_only=True)
class Muon(TorchOptimizer):
    """Orthogonalized momentum for weight matrices (Jordan et al. 2024), and Adam for the rest.

    `torch.optim.Muon` updates a matrix `w` of shape (outputs, inputs) with gradient `g` by

        mu <- momentum * mu + (1 - momentum) * g
        U S V' = svd(momentum * mu + (1 - momentum) * g)
        w <- w - lr * sqrt(max(1, outputs / inputs)) * U V'

    so that the step has the same length in all singular directions. Newton-Schulz iterations
    approximate `U V'`. Vectors, and matrices with one row or column, get `torch.optim.Adam`.

    The inherited settings of the training loop are documented on `MinibatchOptimizer` and
    `TorchOptimizer`.

    Parameters
    ----------
    lr
        Learning rate of both Muon and Adam.
    epochs
        Maximum number of passes over the training rows.
    average
        Final fraction of the steps over which the returned weights are averaged.
    momentum
        Decay rate of the Nesterov momentum `mu`.

    Examples
    --------
    >>> from tramlab import CausalFlowDAG
    >>> from tramlab_missions.synthetic import Vaca
    >>> from tramlab_plugins import Muon
    >>> flow, train = CausalFlowDAG(Vaca().spec()), Vaca().split().train
    >>> result = flow.fit(train, optimizer=Muon(lr=0.05, epochs=10))
    >>> result["x3"].nll < 1.5  # The true NLL is 1.42.
    True
    """

    lr: Annotated[float, Gt(0), LogUniform(1e-3, 0.3)] = 0.05
    epochs: EpochCount = 100
    average: AverageFraction = 0.3
    momentum: Annotated[DecayRate, Uniform(0.5, 0.97)] = 0.9

    def build(self, parameters: list[Tensor]) -> list[torch.optim.Optimizer]:
        matrices, vectors = self.matrices_and_rest(parameters)
        adam = torch.optim.Adam(vectors, lr=self.lr, fused=True)
        if not matrices:
            return [adam]
        muon = torch.optim.Muon(matrices, lr=self.lr, momentum=self.momentum, weight_decay=0.0)
        return [adam, muon]


@dataclass(frozen=True, kw_only=True)
class SOAP(TorchOptimizer):
    """Adam in the eigenbasis of Shampoo's preconditioner (Vyas et al. 2024).

    pytorch-optimizer's implementation updates a matrix `w` with gradient `g` by

        w <- w - lr * L adam(L' g R) R'
        A <- 0.95 * A + 0.05 * g g'
        B <- 0.95 * B + 0.05 * g' g

    `adam` is Adam's bias-corrected direction, with both decay rates at 0.95. `L` and `R` are the
    eigenvectors of `A` and `B`, updated by one power iteration every `refresh` steps. A vector has
    only `L`. The first step only initializes them.

    The inherited settings of the training loop are documented on `MinibatchOptimizer` and
    `TorchOptimizer`.

    Parameters
    ----------
    lr
        Learning rate.
    epochs
        Maximum number of passes over the training rows.
    average
        Final fraction of the steps over which the returned weights are averaged.
    refresh
        Number of steps between updates of `L` and `R`.

    Examples
    --------
    >>> from tramlab import CausalFlowDAG
    >>> from tramlab_missions.synthetic import Vaca
    >>> from tramlab_plugins import SOAP
    >>> flow, train = CausalFlowDAG(Vaca().spec()), Vaca().split().train
    >>> result = flow.fit(train, optimizer=SOAP(refresh=5, epochs=10))
    >>> result["x3"].nll < 1.5  # The true NLL is 1.42.
    True
    """

    lr: Annotated[float, Gt(0), LogUniform(1e-3, 0.3)] = 0.05
    epochs: EpochCount = 100
    average: AverageFraction = 0.3
    refresh: Annotated[int, Gt(0), LogUniform(3, 50)] = 10

    def build(self, parameters: list[Tensor]) -> torch.optim.Optimizer:
        return LibrarySOAP(
            parameters,
            lr=self.lr,
            weight_decay=0.0,
            precondition_frequency=self.refresh,
            precondition_1d=True,
        )


@dataclass(frozen=True, kw_only=True)
class ScheduleFree(TorchOptimizer):
    """Schedule-free AdamW (Defazio et al. 2024), from schedulefree, without weight decay.

    `z` takes Adam's steps without momentum, and `x` is a weighted average of `z`. Both start at the
    initial weights, and the fit returns `x`. At step `t`, counted from 1:

        g = gradient at beta1 * x + (1 - beta1) * z
        nu <- 0.999 * nu + 0.001 * g^2
        lr_t = lr * min(1, t / warmup_steps)
        z <- z - lr_t * g / (sqrt(nu / (1 - 0.999^t)) + 1e-8)
        x <- x + (z - x) * lr_t^2 / (lr_1^2 + ... + lr_t^2)

    The inherited settings of the training loop are documented on `MinibatchOptimizer` and
    `TorchOptimizer`.

    Parameters
    ----------
    lr
        Learning rate.
    epochs
        Maximum number of passes over the training rows.
    beta1
        Weight of `x` in the point at which the gradient is evaluated.
    warmup_steps
        Number of steps of linear warm-up, or 0 for none.

    Examples
    --------
    >>> from tramlab import CausalFlowDAG
    >>> from tramlab_missions.synthetic import Vaca
    >>> from tramlab_plugins import ScheduleFree
    >>> flow, train = CausalFlowDAG(Vaca().spec()), Vaca().split().train
    >>> result = flow.fit(train, optimizer=ScheduleFree(lr=0.1, epochs=15))
    >>> result["x3"].nll < 1.5  # The true NLL is 1.42.
    True
    """

    lr: Annotated[float, Gt(0), LogUniform(3e-3, 0.5)] = 0.1
    epochs: EpochCount = 100
    beta1: Annotated[float, Gt(0), Lt(1), Uniform(0.7, 0.98)] = 0.9
    warmup_steps: Annotated[int, Ge(0), Uniform(0, 50)] = 10

    def build(self, parameters: list[Tensor]) -> torch.optim.Optimizer:
        return AdamWScheduleFree(
            parameters, lr=self.lr, betas=(self.beta1, 0.999), warmup_steps=self.warmup_steps
        )
