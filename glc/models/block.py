"""MViT's transformer block, whose attention resamples queries, keys and values on their grid.

The backbone, the fusion module, the decoder and GLC Live's head are all built from `Block`.
"""

from functools import partial

import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.ops import StochasticDepth

from glc.models import kernels
from glc.models.fusions import register_fusion
from glc.models.interface import Checkpointable
from glc.models.tokens import UNIT_STRIDE, Grid, apply_on_grid, interpolate_volume, max_pool_volume


def init_linear_layers(module: nn.Module) -> None:
    """Initialize every `nn.Linear` in `module` with truncated normal weights and zero biases."""
    for layer in module.modules():
        if isinstance(layer, nn.Linear):
            nn.init.trunc_normal_(layer.weight, std=0.02)
            nn.init.zeros_(layer.bias)


class Resample(nn.Module):
    """A 3 x 3 x 3 depthwise convolution that all heads share, followed by LayerNorm.

    Args:
        width: The channel count of one head.
        stride: The convolution's stride along (T, H, W).
        upsample: Whether to multiply the grid by `stride`, with a transposed convolution.
    """

    def __init__(self, width: int, stride: Grid, upsample: bool = False) -> None:
        super().__init__()
        self.conv: nn.Module
        if upsample:
            output_padding = (stride[0] - 1, stride[1] - 1, stride[2] - 1)
            self.conv = nn.ConvTranspose3d(
                width,
                width,
                kernel_size=3,
                stride=stride,
                padding=1,
                output_padding=output_padding,
                groups=width,
                bias=False,
            )
        else:
            self.conv = nn.Conv3d(
                width, width, kernel_size=3, stride=stride, padding=1, groups=width, bias=False
            )
        self.norm = nn.LayerNorm(width, eps=1e-5)

    def forward(self, x: Tensor, grid: Grid) -> Tensor:
        """Resample tokens (B, heads, N, width) on `grid` to (B, heads, M, width)."""
        resampled = apply_on_grid(x.flatten(0, 1), grid, self.conv)
        return self.norm(resampled).unflatten(0, x.shape[:2])


class Attention(nn.Module):
    """Multi-head pooling attention. `Block` documents the arguments."""

    def __init__(
        self,
        width: int,
        heads: int,
        q_stride: Grid | None = None,
        kv_stride: Grid | None = None,
        upsample: bool = False,
    ) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Linear(width, 3 * width)
        self.proj = nn.Linear(width, width)
        self.resample_q = Resample(width // heads, q_stride, upsample) if q_stride else None
        self.resample_k = Resample(width // heads, kv_stride) if kv_stride else None
        self.resample_v = Resample(width // heads, kv_stride) if kv_stride else None

    def forward(self, x: Tensor, grid: Grid | None = None) -> Tensor:
        """Map tokens (B, N, C) to (B, M, C), where M is the number of resampled queries."""
        q, k, v = self.project_qkv(x, grid)
        return self.proj(self.apply_attention(q, k, v).transpose(1, 2).flatten(2))

    def project_qkv(self, x: Tensor, grid: Grid | None) -> tuple[Tensor, Tensor, Tensor]:
        """Return the resampled queries, keys and values, each (B, heads, tokens, C / heads)."""
        qkv = self.qkv(x).unflatten(2, (3, self.heads, -1))  # (B, N, 3, heads, C / heads)
        q, k, v = (projection.transpose(1, 2) for projection in qkv.unbind(2))
        if self.resample_q:
            q = self.resample_q(q, grid)
        if self.resample_k and self.resample_v:
            k = self.resample_k(k, grid)
            v = self.resample_v(v, grid)
        return q, k, v

    def apply_attention(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Return the attention-weighted sum of the values for each query, in the shape of `q`."""
        return F.scaled_dot_product_attention(q, k, v)


@register_fusion("self_attention")
class Block(Checkpointable):
    """A pre-norm transformer block: pooling attention and an MLP, each with a residual connection.

    Args:
        width: The input channel count.
        heads: The number of attention heads, which must divide `width`.
        out_width: The output channel count, which the MLP produces. By default, `width`.
        hidden_width: The MLP's hidden channel count. By default, `4 * width`.
        q_stride: The stride (T, H, W) of the queries' convolution, which sets the output grid.
            None omits the convolution.
        kv_stride: The same for the keys and values. Pooling them makes attention cheaper.
        upsample: Whether `q_stride` multiplies the grid instead of dividing it.
        drop_path: The stochastic depth rate of each residual branch.
    """

    attention_class = Attention

    def __init__(
        self,
        width: int,
        heads: int,
        *,
        out_width: int | None = None,
        hidden_width: int | None = None,
        q_stride: Grid | None = None,
        kv_stride: Grid | None = None,
        upsample: bool = False,
        drop_path: float = 0.0,
    ) -> None:
        super().__init__()
        if width % heads:
            raise ValueError(f"width ({width}) must be divisible by heads ({heads}).")
        out_width = out_width or width
        hidden_width = hidden_width or 4 * width
        self.q_stride = q_stride or UNIT_STRIDE
        self.upsample = upsample
        self.norm1 = nn.LayerNorm(width, eps=1e-6)
        self.attn = self.attention_class(width, heads, q_stride, kv_stride, upsample)
        self.norm2 = nn.LayerNorm(width, eps=1e-6)
        self.fc1 = nn.Linear(width, hidden_width)
        self.activation = nn.GELU()
        self.fc2 = nn.Linear(hidden_width, out_width)
        self.proj = nn.Linear(width, out_width) if out_width != width else None
        self.drop_path = StochasticDepth(drop_path, "row")
        init_linear_layers(self)

    def forward(self, x: Tensor, grid: Grid | None = None) -> Tensor:
        """Return tokens (B, M, out_width) on `get_output_grid(grid)`.

        Args:
            x: Tokens (B, N, width).
            grid: The grid (T, H, W) of the local tokens. Required if either stride is set.
        """
        x = kernels.run(self._apply_attention, x, grid, grad_checkpointing=self.grad_checkpointing)
        return kernels.run(self._apply_mlp, x, grad_checkpointing=self.grad_checkpointing)

    def get_output_grid(self, grid: Grid) -> Grid:
        """Return the grid of the output tokens, for input tokens on `grid`."""
        frame_count, height, width = (
            size * stride if self.upsample else (size + stride - 1) // stride
            for size, stride in zip(grid, self.q_stride, strict=True)
        )
        return frame_count, height, width

    def _apply_attention(self, x: Tensor, grid: Grid | None) -> Tensor:
        update = self.attn(self.norm1(x), grid)
        # The residual connection is resampled to the queries' grid.
        if grid and self.upsample:
            x = apply_on_grid(x, grid, partial(interpolate_volume, grid=self.get_output_grid(grid)))
        elif grid and self.q_stride != UNIT_STRIDE:
            x = apply_on_grid(x, grid, partial(max_pool_volume, stride=self.q_stride))
        return x + self.drop_path(update)

    def _apply_mlp(self, x: Tensor) -> Tensor:
        normalized = self.norm2(x)
        update = self.fc2(self.activation(self.fc1(normalized)))
        shortcut = x if self.proj is None else self.proj(normalized)
        return shortcut + self.drop_path(update)
