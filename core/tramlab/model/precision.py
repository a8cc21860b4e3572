"""Keeps fits and queries in float32 or float64. The likelihood overflows or rounds off in less."""

from collections.abc import Callable
from functools import wraps
from typing import Concatenate

import torch
from torch import nn

from ..errors import TramlabError

SUPPORTED_DTYPES = (torch.float32, torch.float64)


def validate_dtype(dtype: torch.dtype) -> None:
    """Raise `TramlabError` unless a flow's weights can have `dtype`."""
    if dtype not in SUPPORTED_DTYPES:
        raise TramlabError(
            f"A flow cannot be cast to dtype={dtype}, in which its likelihood is inaccurate or "
            "infinite. Use torch.float32 or torch.float64."
        )


def disable_autocast[M: nn.Module, **P, R](
    method: Callable[Concatenate[M, P], R],
) -> Callable[Concatenate[M, P], R]:
    """Decorate a module's `method` to run without `torch.autocast`, whatever the caller's mode."""

    @wraps(method)
    def call_method(module: M, /, *arguments: P.args, **keywords: P.kwargs) -> R:
        if not torch._C._is_any_autocast_enabled():
            return method(module, *arguments, **keywords)
        device_type = next(module.parameters()).device.type
        with torch.autocast("cpu", enabled=False), torch.autocast(device_type, enabled=False):
            return method(module, *arguments, **keywords)

    return call_method
