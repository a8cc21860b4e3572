"""The convex form of a node whose terms are all linear, and its optimality test."""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import NamedTuple, Self, cast

import numpy as np
import torch
from torch import Tensor

from ..data.batches import Batch
from ..data.memory import get_tile_row_count, make_row_slices
from ..model.outcomes import Outcome
from ..model.transforms.base import Backward
from ..results import BACKWARD_COST, Status, Work
from .bounded_step import solve_bounded_step

_FISHER_TILE_ROWS = 256  # Each row is paired with every quadrature point.
_MIN_SPREAD = 1e-12
_RIDGE = 1e-13
_MAX_CACHED_ELEMENTS = 1 << 22  # Of hinge features. Larger ones are recomputed in each pass.

# A point is optimal if its squared Newton step, in standard errors, is below this: 0.0003 squared.
_SQUARED_STEP_TOLERANCE = 1e-7

# The smallest decrease of a mean loss that float64 resolves.
_MIN_RESOLVABLE_GAIN = 1e-13

# A step without gain that changes the shifts by this sum of squares indicates separation.
_SEPARATION_THRESHOLD = 1e-3
# Features are nearly whitened, so a step below this fraction of the threshold needs no pass.
_SHORTCUT_FRACTION = 1e-2

_MAX_INCREMENT = 1e5


class InputBlock(NamedTuple):
    """Consecutive inputs of a convex form that belong together.

    They are the linear shift's features, or those of one network parent. On a node without main
    effects, the parents of a network form one block.

    Attributes
    ----------
    indices
        Their indices among the form's inputs.
    is_linear
        Whether they are the features of the `ls` parents.
    max_knots
        The number of hinges that `Problem.commit` can store for them.
    level_inputs
        Their values at each level, of shape (input_count, level_count), for a network parent with
        levels on a node with main effects. Otherwise None.
    """

    indices: range
    is_linear: bool
    max_knots: int
    level_inputs: np.ndarray | None = None


class Hinges(NamedTuple):
    """Additional features `relu(sign * (inputs[line] - knot))` for a convex form.

    Main effects, or a first layer of ReLU units, represent them exactly. Each array has shape
    (hinge_count,).

    Attributes
    ----------
    lines
        The index of each hinge's input, counted through all of the node's networks in order.
    knots
        The breakpoint of each hinge, on the scale of its input.
    signs
        1 for a hinge that is active above its knot, and -1 for one that is active below.
    """

    lines: np.ndarray
    knots: np.ndarray
    signs: np.ndarray

    def within(self, lines: range) -> np.ndarray:
        """Find the hinges on a range of inputs.

        Parameters
        ----------
        lines
            The input indices.

        Returns
        -------
        A boolean mask of shape (hinge_count,).
        """
        return (self.lines >= lines.start) & (self.lines < lines.stop)

    def take(self, chosen: np.ndarray) -> Self:
        """Select a subset of the hinges.

        Parameters
        ----------
        chosen
            A boolean mask, or an array of indices.

        Returns
        -------
        The selected hinges.
        """
        return type(self)(self.lines[chosen], self.knots[chosen], self.signs[chosen])

    def appended_to(self, inputs: Tensor) -> Tensor:
        """Append the hinge features to `inputs`.

        Parameters
        ----------
        inputs
            The inputs of all networks, of shape (input_count, row_count).

        Returns
        -------
        The features, of shape (input_count + hinge_count, row_count).
        """
        if not len(self.lines):
            return inputs
        input_count = len(inputs)
        layer = np.zeros((input_count + len(self.lines), 1 + input_count))  # The bias is column 0.
        layer[:input_count, 1:] = np.eye(input_count)
        layer[np.arange(input_count, len(layer)), 1 + self.lines] = self.signs
        layer[input_count:, 0] = -self.signs * self.knots
        bias, weight = torch.from_numpy(layer).to(inputs).split_with_sizes((1, input_count), 1)
        features = torch.addmm(bias, weight, inputs)
        features[input_count:].relu_()
        return features


NO_HINGES = Hinges(np.empty(0, int), np.empty(0), np.empty(0))


class ConvexForm:
    """The mean NLL of one node in `x = (weights, location, increments)`, with increments >= 0.

    Every parent enters linearly, so for a flexible node this is the classical model with the same
    parents, plus any hinges. The hinge weights follow the input weights, and the increments start
    at the index `first_bounded`. Get a form from `Problem.convex_point().form`.

    Parameters
    ----------
    outcome
        The node's fitted outcome, which provides the transform.
    batch
        The node's rows, in float64.
    offset
        Added to the mean loss to give the NLL in the units of the data.
    work
        The counters to which evaluations are charged.
    node_size
        The node's number of weights, which sets the unit of work.
    hinges
        Additional piecewise-linear features.
    """

    def __init__(
        self,
        outcome: Outcome,
        batch: Batch,
        offset: float,
        work: Work,
        node_size: int,
        hinges: Hinges = NO_HINGES,
    ) -> None:
        self.outcome = outcome
        self.transform = outcome.transform
        self.batch = batch
        self.rows = batch.rows
        self.offset = offset
        self.work = work
        self.node_size = node_size
        self.negligible_gain = max(_SQUARED_STEP_TOLERANCE / self.rows, _MIN_RESOLVABLE_GAIN)
        self.hinges = hinges
        self.inputs = _concatenate_inputs(batch)
        self.weight_count = len(self.inputs) + len(hinges.lines)
        self.first_bounded = self.weight_count + 1
        self.signs = self.transform.head.get_shift_signs(self.inputs)
        footprint = 8 * ((self.transform.basis_size or 6) + self.weight_count)
        row_slices = make_row_slices(self.rows, get_tile_row_count(footprint, self.inputs.device))
        self._input_tiles = [
            (batch.basis[..., row_slice], self.inputs[:, row_slice]) for row_slice in row_slices
        ]
        is_small = len(hinges.lines) * self.rows <= _MAX_CACHED_ELEMENTS
        self._cached_tiles = list(self._compute_tiles()) if is_small else None

    def _compute_tiles(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Return an iterator over each tile's basis and features, including the hinge features."""
        return ((basis, self.hinges.appended_to(inputs)) for basis, inputs in self._input_tiles)

    @property
    def tiles(self) -> Iterable[tuple[Tensor, Tensor]]:
        """The basis and the features of each slice of rows that fits the cache."""
        return self._cached_tiles or self._compute_tiles()

    @cached_property
    def features(self) -> Tensor:
        """The inputs and hinge features, of shape (weight_count, row_count)."""
        return self.hinges.appended_to(self.inputs)

    def at(self, x: np.ndarray) -> Point:
        """Return the form at the coordinates `x`, evaluated lazily.

        Parameters
        ----------
        x
            The float64 weights, location and increments, of shape (coordinate_count,).

        Returns
        -------
        The point, which does not copy `x`.
        """
        return Point(self, x)

    def thinned(self, stride: int) -> ConvexForm:
        """Subsample the rows.

        Parameters
        ----------
        stride
            Every `stride`-th row is kept.

        Returns
        -------
        The same problem on those rows.
        """
        batch = self.batch.map(lambda tensor: tensor[..., ::stride].contiguous())
        return ConvexForm(self.outcome, batch, self.offset, self.work, self.node_size, self.hinges)

    def ridge(self) -> np.ndarray:
        """Return a tiny ridge penalty, which affects only weights that no row determines.

        Returns
        -------
        A diagonal matrix of shape (coordinate_count, coordinate_count), for `Point.step`.
        """
        return np.diag(np.repeat([_RIDGE, 0], [self.weight_count, self.transform.size]))

    def bent(self, hinges: Hinges) -> ConvexForm:
        """Replace the hinge features. This is charged as one forward pass.

        Parameters
        ----------
        hinges
            The new hinges.

        Returns
        -------
        The same problem with `hinges`.
        """
        self.work.forward_rows += self.rows
        return ConvexForm(self.outcome, self.batch, self.offset, self.work, self.node_size, hinges)

    @cached_property
    def outcome_grid(self) -> tuple[Tensor, Tensor]:
        """The basis at quadrature points that cover all outcomes, and the measure of each."""
        outcomes, measure = self.outcome.make_quadrature(self.inputs.device)
        return self.transform.compute_basis(outcomes), measure


def _concatenate_inputs(batch: Batch) -> Tensor:
    """Return the inputs of all networks in `batch`, of shape (feature_count, row_count)."""
    parts = [part for part in batch.inputs if part is not None]
    if not parts:
        return torch.empty(0, batch.rows, dtype=torch.float64, device=batch.basis.device)
    return (parts[0] if len(parts) == 1 else torch.cat(parts, 1))[0]


class Point:
    """A convex form at one `x`. Each quantity is computed on first access, and cached.

    Parameters
    ----------
    form
        The convex form.
    x
        The float64 weights, location and increments, of shape (coordinate_count,).
    """

    def __init__(self, form: ConvexForm, x: np.ndarray) -> None:
        self.form = form
        self.x = x
        self._head = form.transform.head
        on_device = torch.from_numpy(x).to(form.inputs.device)
        sizes = (form.weight_count, form.transform.size)
        self._weights, coefficients = on_device.split_with_sizes(sizes)
        self._coefficients = coefficients.view(1, -1, 1)

    @cached_property
    def _tiles(self) -> list[tuple[Tensor, Backward]]:
        """The head inputs for each tile of the form, and their backward function."""
        form = self.form
        tiles = []
        for basis, features in form.tiles:
            head_inputs, backward = form.transform.forward(self._coefficients, basis)
            if form.weight_count:
                head_inputs.addcmul_(form.signs, self._weights @ features)
            tiles.append((head_inputs, backward))
        form.work.forward_rows += form.rows
        return tiles

    @cached_property
    def loss(self) -> float:
        """The mean NLL."""
        total = sum(
            self._head.compute_loss(head_inputs).sum().item() for head_inputs, _ in self._tiles
        )
        return total / self.form.rows + self.form.offset

    def spread_ratio(self, other: Point) -> float:
        """Compare each row's slope or interval width with that at another point.

        Parameters
        ----------
        other
            A point of the same form.

        Returns
        -------
        The minimum over rows of the value at `other` divided by the value here.
        """
        pairs = zip(self._tiles, other._tiles)
        return min((new[0, -1] / old[0, -1]).min().item() for (old, _), (new, _) in pairs)

    @cached_property
    def gradient(self) -> np.ndarray:
        """The gradient of `loss` with respect to `x`, of shape (coordinate_count,)."""
        total = None
        for (head_inputs, backward), (_, features) in zip(self._tiles, self.form.tiles):
            grad_head_inputs, grad_shift = self._head.compute_gradient(head_inputs)
            tile_gradient = backward(grad_head_inputs).view(-1)
            if self.form.weight_count:
                tile_gradient = torch.cat((torch.mv(features, grad_shift.view(-1)), tile_gradient))
            total = tile_gradient if total is None else total.add_(tile_gradient)
        self.form.work.backward_rows += self.form.rows
        return cast(Tensor, total).numpy(force=True) / self.form.rows

    @cached_property
    def hessian(self) -> np.ndarray:
        """The observed information per row, of shape (coordinate_count, coordinate_count)."""
        return self._compute_information(self._head.compute_curvature)

    @cached_property
    def cautious_hessian(self) -> np.ndarray:
        """`hessian` with extra curvature in the tails.

        Its steps stay short where a weight is determined by a few extreme rows.
        """
        return self._compute_information(self._head.compute_safeguarded_curvature)

    def _compute_information(self, compute_curvature: Callable[[Tensor], Tensor]) -> np.ndarray:
        """Return the mean Hessian over rows, with the head's curvature from `compute_curvature`."""
        total = np.zeros((len(self.x), len(self.x)))
        for (head_inputs, _), (basis, features) in zip(self._tiles, self.form.tiles):
            self._add_hessian(total, basis, compute_curvature(head_inputs), features)
        return total / self.form.rows

    @cached_property
    def fisher(self) -> np.ndarray:
        """The expected information per row: exact for a discrete node, else by quadrature."""
        form = self.form
        grid, measure = form.outcome_grid
        grid_inputs, _ = form.transform.forward(self._coefficients, grid)
        unshifted = grid_inputs.permute(2, 1, 0)  # (point_count, input_count, 1)
        total = np.zeros((len(self.x), len(self.x)))
        for features in form.features.split(_FISHER_TILE_ROWS, 1):
            head_inputs = unshifted + form.signs * (self._weights @ features)
            head_inputs[:, -1].clamp_min_(_MIN_SPREAD)
            probabilities = (measure.log()[:, None] - self._head.compute_loss(head_inputs)).softmax(
                0
            )
            weighted = self._head.compute_curvature(head_inputs) * probabilities[:, None]
            self._add_hessian(
                total,
                basis=grid.repeat_interleave(features.shape[1], -1),
                curvature=weighted.transpose(0, 1).flatten(1)[None],
                features=features.repeat(1, len(measure)),
            )
        return total / form.rows

    def _add_hessian(
        self, total: np.ndarray, basis: Tensor, curvature: Tensor, features: Tensor
    ) -> None:
        """Add one tile's summed Hessian to `total` in place, and charge its work."""
        weight_count = self.form.weight_count
        coefficient_block, cross_block = self.form.transform.compute_hessian_blocks(
            basis, curvature, features
        )
        total[weight_count:, weight_count:] += coefficient_block.cpu().numpy()
        if weight_count:
            total[weight_count:, :weight_count] += cross_block.cpu().numpy()
            total[:weight_count, weight_count:] = total[weight_count:, :weight_count].T
            shift_curvature = curvature[0, :-1].sum(0)
            total[:weight_count, :weight_count] += (
                ((features * shift_curvature) @ features.T).cpu().numpy()
            )
        # Half of an outer product per row. A discrete outcome involves only two cutpoints.
        width = weight_count + (self.form.transform.basis_size or 2)
        passes = max(BACKWARD_COST, width * len(self.x) // (2 * self.form.node_size))
        self.form.work.curvature_rows += passes * features.shape[1]

    def step(
        self, metric: np.ndarray, penalty: np.ndarray | None = None
    ) -> tuple[np.ndarray, float]:
        """Minimize the quadratic model of the loss, keeping the increments non-negative.

        Parameters
        ----------
        metric
            The model's Hessian, of shape (coordinate_count, coordinate_count).
        penalty
            A matrix of the same shape. If given, `x' penalty x / 2` is added to the loss.

        Returns
        -------
        The step, of shape (coordinate_count,), and the directional derivative along it. They are
        zero and NaN if `metric` cannot be factored.
        """
        gradient = self.gradient
        if penalty is not None:
            metric, gradient = metric + penalty, gradient + penalty @ self.x
        step = solve_bounded_step(metric, gradient, self.x, self.form.first_bounded)
        if step is None:
            return np.zeros_like(self.x), math.nan
        return step, float(gradient @ step)

    @cached_property
    def newton(self) -> tuple[np.ndarray, float]:
        """The result of `step` for `hessian`."""
        return self.step(self.hessian)

    @property
    def runs_away(self) -> bool:
        """Whether the transform is so steep that the parents almost determine the outcome."""
        return bool(self.x[self.form.first_bounded :].max(initial=0) > _MAX_INCREMENT)

    @cached_property
    def status(self) -> Status:
        """CONVERGED if the Newton step is below 0.0003 standard errors, and otherwise RUNNING.

        It is NO_FINITE_OPTIMUM under separation, where the gain vanishes but the step does not.
        """
        form = self.form
        step, slope = self.newton
        if self.runs_away:
            return Status.NO_FINITE_OPTIMUM
        if not -slope < form.negligible_gain:
            return Status.RUNNING
        if not self._changes_shifts(step[: form.weight_count]):
            return Status.CONVERGED
        return Status.NO_FINITE_OPTIMUM if -slope < _MIN_RESOLVABLE_GAIN else Status.RUNNING

    def _changes_shifts(self, weight_step: np.ndarray) -> bool:
        """Return whether `weight_step` changes the rows' shifts enough to indicate separation."""
        if weight_step @ weight_step * self.form.rows < _SHORTCUT_FRACTION * _SEPARATION_THRESHOLD:
            return False
        shifts = torch.from_numpy(weight_step).to(self._weights.device) @ self.form.features
        return not torch.dot(shifts, shifts).item() < _SEPARATION_THRESHOLD
