"""The Multiscale Vision Transformer (MViT) backbone, with the paper's global token.

The four global embeddings are the paper's variants (a) to (d), selected by MVIT.GLOBAL_EMBED. Each
maps the normalized video (B, 3, T, H, W) and its patch embeddings (B, C, t, h, w) to (B, C).
"""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from glc.errors import GlcError
from glc.models import kernels
from glc.models.block import Block, init_linear_layers
from glc.models.interface import normalise
from glc.models.tokens import (
    SPATIAL_STRIDE,
    UNIT_STRIDE,
    Grid,
    Stage,
    interpolate_volume,
    join_tokens,
)

PATCH_STRIDE: Grid = (2, 4, 4)


def build_patch_embedding(width: int) -> nn.Conv3d:
    """Return the convolution that embeds overlapping RGB patches in `width` channels."""
    return nn.Conv3d(3, width, kernel_size=(3, 7, 7), stride=PATCH_STRIDE, padding=(1, 3, 3))


def get_global_grid(patch_grid: Grid) -> Grid:
    """Return the grid that is flattened into the global token: 1/8 of `patch_grid` in space."""
    return patch_grid[0], math.ceil(patch_grid[1] / 8), math.ceil(patch_grid[2] / 8)


def _create_embedding(token_count: int, width: int) -> nn.Parameter:
    return nn.Parameter(nn.init.trunc_normal_(torch.empty(1, token_count, width), std=0.02))


class MaxInputEmbedding(nn.Module):
    """Variant (a): max pooling of the input frames, then a linear layer."""

    def __init__(self, width: int, patch_grid: Grid) -> None:
        super().__init__()
        self.grid = get_global_grid(patch_grid)
        self.linear = nn.Linear(3 * math.prod(self.grid), width)

    def forward(self, video: Tensor, patches: Tensor) -> Tensor:
        kernel_size = [
            max(size // pooled_size, 1)
            for size, pooled_size in zip(video.shape[2:], self.grid, strict=True)
        ]
        pooled = F.max_pool3d(video, kernel_size)
        return self.linear(interpolate_volume(pooled, self.grid).flatten(1))


class MaxTokensEmbedding(nn.Module):
    """Variant (b): the maximum of each channel over all patch embeddings."""

    def __init__(self, width: int, patch_grid: Grid) -> None:
        super().__init__()

    def forward(self, video: Tensor, patches: Tensor) -> Tensor:
        return patches.amax((2, 3, 4))


class ConvTokensEmbedding(nn.Module):
    """Variant (d), the default: strided convolutions of the patch embeddings, then a linear layer.

    Input of another size is interpolated to the grid that the linear layer was built for.
    """

    def __init__(self, width: int, patch_grid: Grid) -> None:
        super().__init__()
        self.norms = nn.ModuleList(nn.BatchNorm3d(width) for _ in range(3))
        self.convs = nn.ModuleList(
            nn.Conv3d(width, width, kernel_size=3, stride=SPATIAL_STRIDE, padding=1)
            for _ in range(3)
        )
        self.grid = get_global_grid(patch_grid)
        self.linear = nn.Linear(width * math.prod(self.grid), width)
        init_linear_layers(self.linear)

    def forward(self, video: Tensor, patches: Tensor) -> Tensor:
        for norm, conv in zip(self.norms, self.convs, strict=True):
            patches = conv(norm(patches).relu())
        return self.linear(interpolate_volume(patches, self.grid).flatten(1))


class ConvInputEmbedding(ConvTokensEmbedding):
    """Variant (c): the same as (d), with a patch embedding that the backbone does not share."""

    def __init__(self, width: int, patch_grid: Grid) -> None:
        super().__init__(width, patch_grid)
        self.patch_embed = build_patch_embedding(width)

    def forward(self, video: Tensor, patches: Tensor) -> Tensor:
        return super().forward(video, self.patch_embed(video))


GLOBAL_EMBEDDINGS = {
    "max_input": MaxInputEmbedding,
    "max_tokens": MaxTokensEmbedding,
    "conv_input": ConvInputEmbedding,
    "conv_tokens": ConvTokensEmbedding,
}


class MViT(nn.Module):
    """MViT, by default MViT-B. Each stage after the first halves the grid's height and width.

    Args:
        input_shape: The (T, H, W) that the position embeddings are learned for. They are
            interpolated for input of any other shape.
        width: The first stage's channel count, which doubles at each later stage.
        heads: The first stage's number of attention heads, which doubles likewise.
        depths: The number of blocks in each stage.
        kv_stride: The first stage's spatial stride for keys and values, which halves down to 1.
        mlp_ratio: The MLP's hidden channel count as a multiple of the block's input width.
        drop_path: The last block's stochastic depth rate. It rises linearly from 0 at the first.
        class_token: Whether to insert a class token after the global token.
        global_embed: A key of `GLOBAL_EMBEDDINGS`, or "none" for no global token.
    """

    def __init__(
        self,
        input_shape: Grid = (8, 256, 256),
        width: int = 96,
        heads: int = 1,
        depths: Sequence[int] = (1, 2, 11, 2),
        kv_stride: int = 8,
        mlp_ratio: float = 4.0,
        drop_path: float = 0.2,
        class_token: bool = False,
        global_embed: str = "conv_tokens",
    ) -> None:
        super().__init__()
        self.patch_grid = (
            input_shape[0] // PATCH_STRIDE[0],
            input_shape[1] // PATCH_STRIDE[1],
            input_shape[2] // PATCH_STRIDE[2],
        )
        self.widths = [width * 2**stage for stage in range(len(depths))]
        self.heads = [heads * 2**stage for stage in range(len(depths))]
        self.kv_strides = [max(kv_stride // 2**stage, 1) for stage in range(len(depths))]

        self.patch_embed = build_patch_embedding(width)
        self.pos_embed_spatial = _create_embedding(math.prod(self.patch_grid[1:]), width)
        self.pos_embed_temporal = _create_embedding(self.patch_grid[0], width)
        self.cls_token = _create_embedding(1, width) if class_token else None
        self.pos_embed_class = _create_embedding(1, width) if class_token else None
        self.global_embed = None
        if global_embed != "none":
            self.global_embed = GLOBAL_EMBEDDINGS[global_embed](width, self.patch_grid)

        # A stage's first block pools the grid, and its last block widens for the next stage.
        block_stages = [stage for stage, depth in enumerate(depths) for _ in range(depth)]
        last_index = len(block_stages) - 1
        self.blocks = nn.ModuleList()
        for index, stage in enumerate(block_stages):
            starts_stage = index > 0 and stage != block_stages[index - 1]
            next_stage = block_stages[min(index + 1, last_index)]
            self.blocks.append(
                Block(
                    self.widths[stage],
                    self.heads[stage],
                    out_width=self.widths[next_stage],
                    hidden_width=int(self.widths[stage] * mlp_ratio),
                    q_stride=SPATIAL_STRIDE if starts_stage else None,
                    kv_stride=(1, self.kv_strides[stage], self.kv_strides[stage]),
                    drop_path=drop_path * index / max(last_index, 1),
                )
            )

    def forward(self, video: Tensor) -> list[Stage]:
        """Map RGB video (B, 3, T, H, W) to the embedded input, followed by each stage's output."""
        stages = [kernels.run(self.embed, video)]
        x, grid = stages[0]
        for block in self.blocks:
            assert isinstance(block, Block)
            if block.q_stride != UNIT_STRIDE:
                stages.append(Stage(x, grid))
            x = block(x, grid)
            grid = block.get_output_grid(grid)
        return [*stages, Stage(x, grid)]

    def embed(self, video: Tensor) -> Stage:
        """Map RGB video (B, 3, T, H, W) to tokens on the grid (T / 2, H / 4, W / 4)."""
        self._check_input_shape(video)
        video = normalise(video).contiguous(memory_format=torch.channels_last_3d)
        patches = self.patch_embed(video)
        batch_size, width = patches.shape[:2]
        grid = (patches.shape[2], patches.shape[3], patches.shape[4])

        pos_embed = self.pos_embed_temporal[:, :, None] + self.pos_embed_spatial[:, None]
        pos_embed = pos_embed.unflatten(2, self.patch_grid[1:]).movedim(4, 1)  # (1, C, t, h, w)
        volume = patches + interpolate_volume(pos_embed, grid)

        special = volume.new_zeros(batch_size, 0, width)
        if self.global_embed is not None:
            special = self.global_embed(video, patches)[:, None]
        if self.cls_token is not None and self.pos_embed_class is not None:
            class_token = self.cls_token + self.pos_embed_class
            special = torch.cat([special, class_token.expand(batch_size, 1, width)], dim=1)
        return Stage(join_tokens(special, volume), grid)

    def get_layer_parameters(self) -> list[list[nn.Parameter]]:
        """Return the parameters of the stem and then of each block, for SOLVER.LAYER_DECAY."""
        stem = [*self.parameters(recurse=False), *self.patch_embed.parameters()]
        return [stem, *(list(block.parameters()) for block in self.blocks)]

    def _check_input_shape(self, video: Tensor) -> None:
        total_stride = PATCH_STRIDE[1] * 2 ** (len(self.widths) - 1)
        if (
            video.ndim != 5
            or video.shape[1] != 3
            or video.shape[2] % PATCH_STRIDE[0]
            or video.shape[3] % total_stride
            or video.shape[4] % total_stride
        ):
            raise GlcError(
                f"MViT expects video of shape (B, 3, T, H, W), with T even and H and W "
                f"multiples of {total_stride}, but got {[*video.shape]}."
            )
