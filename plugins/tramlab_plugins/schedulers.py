"""Learning-rate schedulers."""

import math
from dataclasses import dataclass
from typing import Annotated

from annotated_types import Ge, Gt, Le, Lt

from tramlab import LogUniform, Progress, Scheduler, Uniform

_ONECYCLE_INITIAL_FACTOR = 1 / 25  # As in `torch.optim.lr_scheduler.OneCycleLR`.


def _anneal_cosine(fraction: float, final: float) -> float:
    """Return the half cosine that decreases from 1 at `fraction=0` to `final` at `fraction=1`."""
    return final + (1 - final) * (1 + math.cos(math.pi * fraction)) / 2


@dataclass(frozen=True, kw_only=True)
class Constant(Scheduler):
    """Constant learning rate.

        learning_rate = lr

    Examples
    --------
    >>> from tramlab_plugins import Adam, Constant
    >>> recipe = Adam(schedule=Constant())
    >>> [recipe.schedule.factor(fraction) for fraction in (0, 0.5, 1)]
    [1.0, 1.0, 1.0]
    """


@dataclass(frozen=True, kw_only=True)
class Cosine(Scheduler):
    """Cosine annealing from `lr` to `final * lr`.

    After the fraction `f` of the stage:

        learning_rate = lr * (final + (1 - final) * (1 + cos(pi * f)) / 2)

    Parameters
    ----------
    final
        Learning rate at the end of the stage, relative to `lr`.

    Examples
    --------
    >>> from tramlab_plugins import Adam, Cosine
    >>> recipe = Adam(schedule=Cosine(final=0.1))
    >>> [round(recipe.schedule.factor(fraction), 2) for fraction in (0, 0.5, 1)]
    [1.0, 0.55, 0.1]
    """

    final: Annotated[float, Ge(0), Le(1), LogUniform(1e-3, 0.3)] = 0.01

    def factor(self, fraction: float) -> float:
        return _anneal_cosine(fraction, self.final)


@dataclass(frozen=True, kw_only=True)
class OneCycle(Scheduler):
    """Cosine warm-up from `lr / 25` to `lr`, then cosine annealing to `final * lr`.

    After the fraction `f` of the stage:

        anneal(u, end) = end + (1 - end) * (1 + cos(pi * u)) / 2
        learning_rate = lr * anneal(1 - f / warmup, 1 / 25)              if f < warmup
        learning_rate = lr * anneal((f - warmup) / (1 - warmup), final)  otherwise

    A node may freeze only if its last improvement was not before the peak, or if half of the
    annealing is over.

    Parameters
    ----------
    warmup
        Fraction of the stage after which the learning rate peaks.
    final
        Learning rate at the end of the stage, relative to `lr`.

    Examples
    --------
    >>> from tramlab_plugins import Adam, OneCycle
    >>> recipe = Adam(schedule=OneCycle(warmup=0.2, final=0.01))
    >>> [round(recipe.schedule.factor(fraction), 2) for fraction in (0, 0.1, 0.2, 1)]
    [0.04, 0.52, 1.0, 0.01]
    """

    warmup: Annotated[float, Gt(0), Lt(1), Uniform(0.02, 0.5)] = 0.3
    final: Annotated[float, Ge(0), Le(1), LogUniform(1e-4, 0.1)] = 1e-3

    def factor(self, fraction: float) -> float:
        if fraction < self.warmup:
            return _anneal_cosine(1 - fraction / self.warmup, _ONECYCLE_INITIAL_FACTOR)
        return _anneal_cosine((fraction - self.warmup) / (1 - self.warmup), self.final)

    def allows_freezing(self, progress: Progress) -> bool:
        # Epochs without improvement during the warm-up do not justify freezing.
        last_improvement = progress.fraction * (1 - progress.stale / progress.epoch)
        annealing_midpoint = (1 + self.warmup) / 2
        return last_improvement >= self.warmup or progress.fraction >= annealing_midpoint


@dataclass(frozen=True, kw_only=True)
class Plateau(Scheduler):
    """Per-node reduction of the learning rate whenever the node's NLL stops improving.

    `scale` starts at 1. After every `patience` consecutive epochs without improvement:

        scale <- max(decay * scale, floor)
        learning_rate = lr * scale

    A node may freeze only after its learning rate has been reduced.

    Parameters
    ----------
    patience
        Number of epochs without an improvement above the optimizer's `min_delta` per reduction.
    decay
        Factor of each reduction.
    floor
        Minimum learning rate, relative to `lr`.

    Examples
    --------
    >>> from tramlab import Progress
    >>> from tramlab_plugins import Adam, Plateau
    >>> recipe = Adam(schedule=Plateau(patience=2, decay=0.5))
    >>> [recipe.schedule.adapt(Progress(stale=stale)) for stale in (0, 1, 2)]
    [1.0, 1.0, 0.5]
    """

    patience: Annotated[int, Gt(0), LogUniform(1, 30)] = 15
    decay: Annotated[float, Gt(0), Lt(1), Uniform(0.1, 0.7)] = 0.3
    floor: Annotated[float, Gt(0), Lt(1)] = 1e-3

    def adapt(self, progress: Progress) -> float:
        should_reduce = progress.stale and progress.stale % self.patience == 0
        return max(progress.scale * self.decay, self.floor) if should_reduce else progress.scale

    def allows_freezing(self, progress: Progress) -> bool:
        return progress.scale < 1
