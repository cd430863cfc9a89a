"""Token sequences on a space-time grid, and the operations that resample them.

Tokens are (B, S + T * H * W, C): S special tokens (global, then class), followed by the local
tokens of a (T, H, W) grid. A volume is the local tokens alone, as (B, C, T, H, W).
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

Grid = tuple[int, int, int]  # a size or a stride along (T, H, W)
UNIT_STRIDE: Grid = (1, 1, 1)
SPATIAL_STRIDE: Grid = (1, 2, 2)
TEMPORAL_STRIDE: Grid = (2, 1, 1)


class Stage(NamedTuple):
    """A backbone's output at one resolution.

    Attributes:
        tokens: (B, S + T * H * W, C). The S special tokens, if any, precede the local tokens.
        grid: The size (T, H, W) of the local tokens' grid.
    """

    tokens: Tensor
    grid: Grid

    @property
    def volume(self) -> Tensor:
        """The local tokens, (B, C, T, H, W)."""
        return split_tokens(self.tokens, self.grid)[1]


def split_tokens(tokens: Tensor, grid: Grid) -> tuple[Tensor, Tensor]:
    """Split tokens into the special tokens (B, S, C) and the volume (B, C, T, H, W)."""
    local_count = math.prod(grid)
    special, local = tokens.split([tokens.shape[1] - local_count, local_count], dim=1)
    return special, local.unflatten(1, grid).movedim(4, 1)


def join_tokens(special: Tensor, volume: Tensor) -> Tensor:
    """Concatenate special tokens and a volume. This is the inverse of `split_tokens`."""
    return torch.cat([special, volume.movedim(1, 4).flatten(1, 3)], dim=1)


def apply_on_grid(tokens: Tensor, grid: Grid, operation: Callable[[Tensor], Tensor]) -> Tensor:
    """Apply a 3-D operation to the volume of `tokens`, leaving the special tokens unchanged."""
    special, volume = split_tokens(tokens, grid)
    return join_tokens(special, operation(volume))


def apply_per_frame(volume: Tensor, operation: Callable[[Tensor], Tensor]) -> Tensor:
    """Apply a 2-D operation to each frame of a volume. 2-D kernels are much faster than 3-D."""
    images = volume.movedim(1, 4).flatten(0, 1).movedim(3, 1)  # (B * T, C, H, W), channels-last
    return operation(images).unflatten(0, (volume.shape[0], -1)).transpose(1, 2)


def max_pool_volume(volume: Tensor, stride: Grid) -> Tensor:
    """Max-pool each frame of a volume with a 3 x 3 kernel and the spatial part of `stride`."""
    return apply_per_frame(volume, lambda images: F.max_pool2d(images, 3, stride[1:], padding=1))


def interpolate_volume(volume: Tensor, grid: Grid) -> Tensor:
    """Resize a volume to (B, C, *grid) trilinearly, as one 2-D step in space and one in time."""
    if volume.shape[3:] != grid[1:]:
        volume = apply_per_frame(
            volume, lambda images: F.interpolate(images, grid[1:], mode="bilinear")
        )
    if volume.shape[2] != grid[0]:
        image = volume.movedim(1, 4).flatten(2, 3).movedim(3, 1)  # (B, C, T, H * W), channels-last
        image = F.interpolate(image, (grid[0], grid[1] * grid[2]), mode="bilinear")
        volume = image.unflatten(3, grid[1:])
    return volume
