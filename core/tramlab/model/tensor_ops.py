"""Tensor helpers: cached constants, and fast replacements for two slow float32 kernels.

With AVX-512, torch's `log1p` and `expm1` take ten times as long as `log`. The formulas here avoid
them and are equally accurate. With AVX2, torch's kernels are faster.
"""

from collections.abc import Callable, Hashable
from functools import lru_cache

import torch
from numpy.typing import ArrayLike
from torch import Tensor

_KERNELS_ARE_SLOW = torch.backends.cpu.get_cpu_capability() == "AVX512"
_MIN_ELEMENT_COUNT = 600  # Below this, one slow kernel is faster than several fast ones.
_SOFTPLUS_THRESHOLD = 40  # Above this, softplus(x) equals x.


def get_constant(
    reference: Tensor, build: Callable[..., ArrayLike], *arguments: Hashable
) -> Tensor:
    """Return a cached `build(*arguments)` with the dtype and device of `reference`. Read-only."""
    return _build_constant(build, arguments, reference.dtype, reference.device)


@lru_cache(maxsize=512)
def _build_constant(
    build: Callable[..., ArrayLike],
    arguments: tuple[Hashable, ...],
    dtype: torch.dtype,
    device: torch.device,
) -> Tensor:
    """Return `build(*arguments)` as a tensor, cached by all parameters."""
    with torch.inference_mode(False):  # Autograd cannot save inference tensors.
        return torch.tensor(build(*arguments), dtype=dtype, device=device)


def _has_slow_kernel(x: Tensor) -> bool:
    """Return whether the replacement formulas apply to `x`, and beat torch's kernels."""
    is_large = _KERNELS_ARE_SLOW and x.numel() > _MIN_ELEMENT_COUNT
    return is_large and x.dtype is torch.float32 and x.is_cpu and not x.requires_grad


def compute_softplus(x: Tensor) -> Tensor:
    """Return `log(1 + exp(x))`. The fast path is `-log(sigmoid(-x))` plus a rounding correction."""
    if not _has_slow_kernel(x):
        return torch.nn.functional.softplus(x)
    clamped = x.clamp_max(_SOFTPLUS_THRESHOLD)
    result = clamped.sigmoid()
    complement = clamped.neg_().sigmoid_()
    result.add_(complement - 1).sub_(complement.log_())
    return torch.maximum(result, x, out=result)


def compute_exponential_cdf(x: Tensor) -> Tensor:
    """Return `1 - exp(-x)`. The fast path is `tanh(x / 2) / sigmoid(x)`."""
    if not _has_slow_kernel(x):
        return x.neg().expm1().neg()
    return x.mul(0.5).tanh_().div_(x.sigmoid())
