"""The activation functions of hidden layers."""

from collections.abc import Callable
from functools import partial
from typing import Literal, NamedTuple

import torch
from torch import Tensor

type ActivationName = Literal["relu", "silu", "tanh", "sigmoid"]


class Activation(NamedTuple):
    """An elementwise function and its derivative.

    `backward(grad_output, argument)` takes the tensor that was passed to `apply`. All functions
    except SiLU overwrite that tensor with their output, which determines their derivative.
    """

    apply: Callable[[Tensor], Tensor]
    backward: Callable[[Tensor, Tensor], Tensor]
    weight_variance: float  # Times 1 / input_count, it keeps the next layer's variance near 1.


_aten = torch.ops.aten

ACTIVATIONS: frozendict[str, Activation] = frozendict(
    relu=Activation(Tensor.relu_, partial(_aten.threshold_backward.default, threshold=0), 2),
    silu=Activation(torch.nn.functional.silu, _aten.silu_backward.default, 2),
    tanh=Activation(Tensor.tanh_, _aten.tanh_backward.default, 2),
    sigmoid=Activation(Tensor.sigmoid_, _aten.sigmoid_backward.default, 4),
)
RELU = ACTIVATIONS["relu"]
