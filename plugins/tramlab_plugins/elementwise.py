"""First-order optimizers that update each weight independently, so that fusing nodes is exact.

They are implemented here because `torch.optim` has one learning rate per tensor, and its overhead
per step exceeds the cost of a small node's gradient. Tests compare them with the library versions.

In the update rules, `w` is the weights, `g` their gradient on the batch, and `t` the step, counted
from 1. `w`, `g` and all state have the shape (node_count, size), and the state starts at zero.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, NamedTuple

import torch
from annotated_types import Ge, Gt
from torch import Tensor

from tramlab import Batch, LogUniform, MinibatchOptimizer, Problem, Status, Stepper, Uniform

from .fields import AverageFraction, DecayRate, EpochCount

# RAdam uses the second moment once its effective window exceeds this many steps, as torch does.
_MIN_WINDOW_LENGTH = 5
# Most ReLU units of a wide network are dead, with a zero second moment, and sqrt(0) is 6x slower.
_WIDE_WEIGHT_COUNT, _MIN_SECOND_MOMENT = 5000, 1e-36


class MomentumState(NamedTuple):
    """State of `SGD` and `Lion`."""

    mu: Tensor  # Momentum.


class AdamState(NamedTuple):
    """State of `Adam` and its variants: moving averages, without bias correction."""

    mu: Tensor  # First moment of the gradient.
    nu: Tensor  # Second moment of the gradient.


@dataclass(frozen=True, kw_only=True)
class Elementwise(MinibatchOptimizer):
    """Base class of fusable first-order optimizers. A subclass implements `direction`.

        w <- (1 - lr * weight_decay) * w - lr * factor * direction

    The inherited settings of the training loop are documented on `MinibatchOptimizer`.

    Parameters
    ----------
    epochs
        Maximum number of passes over the training rows.
    weight_decay
        Decoupled weight decay: it enters neither the gradient nor the state. Any value above 0
        moves the optimum.

    Attributes
    ----------
    buffers
        Number of state tensors that `direction` receives.
    state_type
        Named tuple class for the state tensors. Unless it has `buffers` fields, they are a list.
    """

    fusable: ClassVar[bool] = True
    needs_autograd: ClassVar[bool] = False
    buffers: ClassVar[int] = 1
    state_type: ClassVar[Any] = None

    epochs: EpochCount = 300
    weight_decay: Annotated[float, Ge(0)] = 0.0

    def direction(
        self, gradient: Tensor, state: Sequence[Tensor], step: int
    ) -> tuple[Tensor, float]:
        """Update `state` in place, and return the direction and the scalar factor of one step.

        Parameters
        ----------
        gradient
            Gradient on the batch, of shape (node_count, size). It may be overwritten.
        state
            `buffers` tensors of the same shape, initially zero.
        step
            Number of this step, counted from 1.

        Returns
        -------
        A tensor of the same shape and a factor. Their product, times the learning rate, is
        subtracted from the weights.
        """
        raise NotImplementedError

    def move(self, problem: Problem, direction: Tensor, factor: float) -> None:
        """Decay `problem.weights`, and subtract `learning_rate * factor * direction` in place."""
        weights = problem.weights
        if self.weight_decay:
            weights.addcmul_(weights, problem.learning_rate, value=-self.weight_decay)
        weights.addcmul_(direction, problem.learning_rate, value=-factor)

    def start(self, problem: Problem) -> Stepper:
        return _ElementwiseStepper(problem, self)


class _ElementwiseStepper(Stepper):
    """Holds the step count and the state tensors of an `Elementwise` recipe for one stack."""

    def __init__(self, problem: Problem, recipe: Elementwise) -> None:
        super().__init__(problem)
        self.recipe = recipe
        self.count = 0
        self._set_state([torch.zeros_like(problem.weights) for _ in range(recipe.buffers)])

    def step(self, batch: Batch) -> Status:
        """Apply the recipe's update rule to the gradient on `batch`."""
        problem = self.problem
        self.count += 1
        direction, factor = self.recipe.direction(problem.gradient(batch), self.state, self.count)
        self.recipe.move(problem, direction, factor)
        return Status.RUNNING

    def keep(self, nodes: Tensor) -> None:
        """Restrict the state to the stack indices `nodes`."""
        self._set_state([buffer[nodes] for buffer in self.state])

    def _set_state(self, buffers: list[Tensor]) -> None:
        """Store `buffers` as the recipe's `state_type`, or as a list if that does not match."""
        state_type = self.recipe.state_type
        # A subclass of `Adam` may raise `buffers` and still inherit `state_type`.
        is_named = state_type is not None and len(state_type._fields) == len(buffers)
        self.state: Sequence[Tensor] = state_type(*buffers) if is_named else buffers


@dataclass(frozen=True, kw_only=True)
class SGD(Elementwise):
    """Stochastic gradient descent with momentum.

    The update of the weights `w` with gradient `g` is that of `torch.optim.SGD` without dampening:

        mu <- momentum * mu + g
        w <- w - lr * mu

    The inherited settings of the training loop are documented on `MinibatchOptimizer`.

    Parameters
    ----------
    lr
        Learning rate.
    average
        Final fraction of the steps over which the returned weights are averaged.
    momentum
        Decay rate of `mu`.
    weight_decay
        Decoupled weight decay: each step first multiplies `w` by `1 - lr * weight_decay`.

    Examples
    --------
    >>> from tramlab import CausalFlowDAG
    >>> from tramlab_missions.synthetic import Vaca
    >>> from tramlab_plugins import SGD
    >>> flow, train = CausalFlowDAG(Vaca().spec()), Vaca().split().train
    >>> result = flow.fit(train, optimizer=SGD(lr=0.1, momentum=0.8, epochs=20))
    >>> result["x3"].nll < 1.5  # The true NLL is 1.42.
    True
    """

    state_type: ClassVar[Any] = MomentumState

    lr: Annotated[float, Gt(0), LogUniform(3e-3, 1.0)] = 0.2
    average: AverageFraction = 0.3
    momentum: Annotated[DecayRate, Uniform(0.5, 0.97)] = 0.9

    def direction(
        self, gradient: Tensor, state: Sequence[Tensor], step: int
    ) -> tuple[Tensor, float]:
        (mu,) = state
        return torch.add(gradient, mu, alpha=self.momentum, out=mu), 1.0


@dataclass(frozen=True, kw_only=True)
class Adam(Elementwise):
    """Adam (Kingma and Ba 2015).

    At step `t`, counted from 1, the weights `w` with gradient `g` are updated by

        mu <- beta1 * mu + (1 - beta1) * g
        nu <- beta2 * nu + (1 - beta2) * g^2
        w <- w - lr * mu / (1 - beta1^t) / (sqrt(nu / (1 - beta2^t)) + eps)

    `weight_decay` is decoupled, as in `torch.optim.AdamW`. `torch.optim.Adam` differs: by default
    it adds the decay to the gradient.

    The inherited settings of the training loop are documented on `MinibatchOptimizer`.

    Parameters
    ----------
    beta1, beta2
        Decay rates of the first moment `mu` and the second moment `nu`.
    eps
        Constant in the denominator that prevents division by zero.
    weight_decay
        Decoupled weight decay: each step first multiplies `w` by `1 - lr * weight_decay`.

    Examples
    --------
    >>> from tramlab import CausalFlowDAG
    >>> from tramlab_missions.synthetic import Vaca
    >>> from tramlab_plugins import Adam
    >>> flow, train = CausalFlowDAG(Vaca().spec()), Vaca().split().train
    >>> result = flow.fit(train, optimizer=Adam(lr=0.03, epochs=20))
    >>> result["x3"].nll < 1.5  # The true NLL is 1.42.
    True
    """

    buffers: ClassVar[int] = 2
    state_type: ClassVar[Any] = AdamState

    beta1: Annotated[DecayRate, Uniform(0.5, 0.95)] = 0.9
    beta2: Annotated[DecayRate, Uniform(0.9, 0.999)] = 0.999
    eps: Annotated[float, Gt(0)] = 1e-8

    def direction(
        self, gradient: Tensor, state: Sequence[Tensor], step: int
    ) -> tuple[Tensor, float]:
        mu, nu = state
        mu.lerp_(gradient, 1 - self.beta1)
        nu.lerp_(gradient.mul_(gradient), 1 - self.beta2)
        # Both bias corrections go into the factor, which saves two passes over the tensors.
        nu_correction = math.sqrt(1 - self.beta2**step)
        if nu.shape[-1] > _WIDE_WEIGHT_COUNT:
            nu = torch.clamp_min(nu, _MIN_SECOND_MOMENT, out=gradient)
        denominator = torch.sqrt(nu, out=gradient).add_(self.eps * nu_correction)
        return torch.div(mu, denominator, out=denominator), nu_correction / (1 - self.beta1**step)


@dataclass(frozen=True, kw_only=True)
class AdamW(Adam):
    """Adam with decoupled weight decay (Loshchilov and Hutter 2019).

    It equals `Adam`, except that `weight_decay` is positive by default and has a search space. At
    step `t`, counted from 1, the weights `w` with gradient `g` are updated by

        mu <- beta1 * mu + (1 - beta1) * g
        nu <- beta2 * nu + (1 - beta2) * g^2
        w <- (1 - lr * weight_decay) * w
        w <- w - lr * mu / (1 - beta1^t) / (sqrt(nu / (1 - beta2^t)) + eps)

    The inherited settings of the training loop are documented on `MinibatchOptimizer`.

    Parameters
    ----------
    beta1, beta2
        Decay rates of the first moment `mu` and the second moment `nu`.
    eps
        Constant in the denominator that prevents division by zero.
    weight_decay
        Decoupled weight decay: each step first multiplies `w` by `1 - lr * weight_decay`.

    Examples
    --------
    >>> from tramlab import CausalFlowDAG
    >>> from tramlab_missions.synthetic import Vaca
    >>> from tramlab_plugins import AdamW
    >>> flow, train = CausalFlowDAG(Vaca().spec()), Vaca().split().train
    >>> result = flow.fit(train, optimizer=AdamW(lr=0.03, weight_decay=0.01, epochs=20))
    >>> result["x3"].nll < 1.5  # The true NLL is 1.42.
    True
    """

    weight_decay: Annotated[float, Ge(0), LogUniform(1e-5, 0.1)] = 1e-3


@dataclass(frozen=True, kw_only=True)
class RAdam(Adam):
    """Adam with a rectified variance (Liu et al. 2020).

    `w`, `t`, `mu` and `nu` are as in `Adam`. `rho` is the effective window length of `nu`:

        rho_inf = 2 / (1 - beta2) - 1
        rho = rho_inf - 2 t beta2^t / (1 - beta2^t)
        r = sqrt((rho - 4) (rho - 2) rho_inf / ((rho_inf - 4) (rho_inf - 2) rho))

        w <- w - lr * mu / (1 - beta1^t)                                         if rho <= 5
        w <- w - lr * r * mu / (1 - beta1^t) / (sqrt(nu / (1 - beta2^t)) + eps)  otherwise

    The inherited settings of the training loop are documented on `MinibatchOptimizer`.

    Parameters
    ----------
    lr
        Learning rate.
    average
        Final fraction of the steps over which the returned weights are averaged.
    beta1, beta2
        Decay rates of the first moment `mu` and the second moment `nu`.
    eps
        Constant in the denominator that prevents division by zero.
    weight_decay
        Decoupled weight decay: each step first multiplies `w` by `1 - lr * weight_decay`.

    Examples
    --------
    >>> from tramlab import CausalFlowDAG
    >>> from tramlab_missions.synthetic import Vaca
    >>> from tramlab_plugins import RAdam
    >>> flow, train = CausalFlowDAG(Vaca().spec()), Vaca().split().train
    >>> result = flow.fit(train, optimizer=RAdam(lr=0.1, epochs=20))
    >>> result["x3"].nll < 1.5  # The true NLL is 1.42.
    True
    """

    lr: Annotated[float, Gt(0), LogUniform(3e-3, 0.5)] = 0.05
    average: AverageFraction = 0.3

    def direction(
        self, gradient: Tensor, state: Sequence[Tensor], step: int
    ) -> tuple[Tensor, float]:
        direction, factor = super().direction(gradient, state, step)
        rho_inf = 2 / (1 - self.beta2) - 1
        rho = rho_inf - 2 * step * self.beta2**step / (1 - self.beta2**step)
        if rho <= _MIN_WINDOW_LENGTH:
            mu, _ = state
            return mu, 1 / (1 - self.beta1**step)
        squared_rectifier = (rho - 4) * (rho - 2) * rho_inf / ((rho_inf - 4) * (rho_inf - 2) * rho)
        return direction, factor * math.sqrt(squared_rectifier)


@dataclass(frozen=True, kw_only=True)
class Lion(Elementwise):
    """Sign descent with momentum (Chen et al. 2023).

    Every weight in `w`, with gradient `g`, changes by the same magnitude:

        w <- w - lr * sign(beta1 * mu + (1 - beta1) * g)
        mu <- beta2 * mu + (1 - beta2) * g

    The inherited settings of the training loop are documented on `MinibatchOptimizer`.

    Parameters
    ----------
    lr
        Learning rate.
    average
        Final fraction of the steps over which the returned weights are averaged.
    beta1
        Weight of the momentum `mu` in the update direction.
    beta2
        Decay rate of `mu`.
    weight_decay
        Decoupled weight decay: each step first multiplies `w` by `1 - lr * weight_decay`.

    Examples
    --------
    >>> from tramlab import CausalFlowDAG
    >>> from tramlab_missions.synthetic import Vaca
    >>> from tramlab_plugins import Lion
    >>> flow, train = CausalFlowDAG(Vaca().spec()), Vaca().split().train
    >>> result = flow.fit(train, optimizer=Lion(lr=0.02, epochs=20))
    >>> result["x3"].nll < 1.5  # The true NLL is 1.42.
    True
    """

    state_type: ClassVar[Any] = MomentumState

    lr: Annotated[float, Gt(0), LogUniform(1e-3, 0.1)] = 0.005
    average: AverageFraction = 0.3
    beta1: Annotated[DecayRate, Uniform(0.5, 0.97)] = 0.9
    beta2: Annotated[DecayRate, Uniform(0.8, 0.995)] = 0.99

    def direction(
        self, gradient: Tensor, state: Sequence[Tensor], step: int
    ) -> tuple[Tensor, float]:
        (mu,) = state
        sign = mu.lerp(gradient, 1 - self.beta1).sign_()
        mu.lerp_(gradient, 1 - self.beta2)
        return sign, 1.0
