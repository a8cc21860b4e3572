"""Tile sizes and allocation of large tensors."""

import math
from collections.abc import Iterable, Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor

# Tensor elements processed at once in a long pass: what fits a CPU cache, or saturates a GPU.
CPU_TILE_SIZE = 3 << 19
GPU_TILE_SIZE = 1 << 26

# Elements encoded at once, so that the float64 intermediates stay in the cache.
ENCODING_BLOCK_SIZE = 1 << 17

CACHE_BYTES = 8 << 20

_MIN_TILE_ROWS = 512  # Below this, per-operation overhead exceeds the cost of cache misses.
_ALIGNMENT = 64  # Matches torch's allocator, since BLAS rounding depends on alignment.


def get_tile_size(device: torch.device) -> int:
    """Return the number of tensor elements that a pass should process at once on `device`."""
    return CPU_TILE_SIZE if device.type == "cpu" else GPU_TILE_SIZE


def get_tile_row_count(footprint: int, device: torch.device) -> int:
    """Return the number of rows per tile on `device`, if each row needs `footprint` elements."""
    return max(_MIN_TILE_ROWS, get_tile_size(device) // footprint)


def make_row_slices(row_count: int, step: int) -> list[slice]:
    """Return consecutive slices of `step` rows that cover `row_count` rows."""
    return [slice(start, start + step) for start in range(0, row_count, step)]


@cache
def raise_mmap_threshold() -> None:
    """Stop glibc from unmapping large temporaries and faulting them in again, page by page.

    glibc raises its threshold after a block of this size is freed. The block is never touched.
    """
    torch.empty(31 << 20, dtype=torch.uint8)


def allocate_tensor(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return an uninitialized tensor, like `torch.empty`.

    Large CPU tensors are allocated by numpy, which requests huge pages. Faulting in small pages
    costs more than filling them.
    """
    byte_count = math.prod(shape) * dtype.itemsize
    if device.type != "cpu" or byte_count <= CACHE_BYTES:
        return torch.empty(shape, dtype=dtype, device=device)
    buffer = np.empty(byte_count + _ALIGNMENT, np.uint8)
    start = -buffer.ctypes.data % _ALIGNMENT
    return torch.from_numpy(buffer[start : start + byte_count]).view(dtype).view(shape)


def concatenate_rows(
    parts: Iterable[Tensor], row_count: int, dtype: torch.dtype, device: torch.device
) -> Tensor:
    """Concatenate `parts` along the last axis, to `row_count` rows, holding one part at a time."""
    result = None
    start = 0
    for part in parts:
        if part.shape[-1] == row_count:
            return part.to(device, dtype)
        if result is None:
            result = allocate_tensor((*part.shape[:-1], row_count), dtype, device)
        result[..., start : start + part.shape[-1]] = part
        start += part.shape[-1]
    assert result is not None
    return result
