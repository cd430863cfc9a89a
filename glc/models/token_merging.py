"""Merging of a ViT's peripheral tokens, which shortens the sequence that its blocks process.

The gaze is usually near the center of an egocentric frame, so this loses less accuracy than a
smaller input of the same cost.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class PeripheralTokenMerging(nn.Module):
    """Averages each 2 x 2 cell of patch tokens, except in a central square.

    Args:
        grid_size: The number of patches along each side of the frame.
        center_size: The side of the central square, in patches.

    Attributes:
        merged_indices: For each patch, the index of its merged token, (grid_size ** 2,).
        averaging: The matrix (merged tokens, patches) whose rows average a token's patches.
    """

    merged_indices: Tensor
    averaging: Tensor

    def __init__(self, grid_size: int, center_size: int) -> None:
        super().__init__()
        positions = torch.arange(grid_size, device="cpu")  # `unique` has no meta kernel
        start = (grid_size - center_size) // 2
        is_central = (positions >= start) & (positions < start + center_size)
        patch_ids = positions[:, None] * grid_size + positions
        cell_ids = patch_ids.numel() + positions[:, None] // 2 * grid_size + positions // 2
        token_ids = torch.where(is_central[:, None] & is_central, patch_ids, cell_ids)
        _, merged_indices = token_ids.flatten().unique(return_inverse=True)
        membership = F.one_hot(merged_indices).T
        # This one is stored, so that the feature cache's checksum of the backbone covers it.
        self.register_buffer("merged_indices", merged_indices)
        self.register_buffer("averaging", membership / membership.sum(1, True), persistent=False)

    def attach(self, blocks: nn.Sequential) -> None:
        """Merge the input of the first of `blocks`, and unmerge the output of the last."""
        blocks[0].register_forward_pre_hook(self._merge_input)
        blocks[-1].register_forward_hook(self._unmerge_output)

    def _merge_input(self, _block: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        """Map (B, S + patches, C) to (B, S + merged tokens, C). The S special tokens are kept."""
        (tokens,) = inputs
        special_count = tokens.shape[1] - self.averaging.shape[1]
        merged = self.averaging @ tokens[:, special_count:]
        return torch.cat([tokens[:, :special_count], merged], dim=1)

    def _unmerge_output(self, _block: nn.Module, _inputs: object, tokens: Tensor) -> Tensor:
        """Copy each merged token to all of its patches."""
        special_count = tokens.shape[1] - self.averaging.shape[0]
        patches = tokens[:, special_count + self.merged_indices]
        return torch.cat([tokens[:, :special_count], patches], dim=1)
