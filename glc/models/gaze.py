"""The paper's gaze network: an encoder (a backbone and a fusion module) and a decoder."""

from collections.abc import Mapping, Sequence
from functools import partial

from torch import Tensor, nn
from torchvision.models.video import MViT_V1_B_Weights

from glc.errors import GlcError
from glc.models.block import Block
from glc.models.convert import load_kinetics_weights, resize_mvit_weights
from glc.models.correlation import GlobalLocalCorrelation
from glc.models.fusions import apply_fusion
from glc.models.interface import GazeModel, VideoModel, log_softmax_per_frame
from glc.models.mvit import MViT
from glc.models.tokens import (
    SPATIAL_STRIDE,
    TEMPORAL_STRIDE,
    Grid,
    Stage,
    apply_on_grid,
    interpolate_volume,
)


class Encoder(nn.Module):
    """A backbone whose last stage is concatenated with a fusion module's output.

    Args:
        backbone: Maps video (B, 3, T, H, W) to a list of `Stage`, highest resolution first.
        fusion: Maps the last stage's tokens and grid to tokens of the same shape, as
            `GlobalLocalCorrelation` does. None omits the fusion.
        width: The channel count of the backbone's last stage.
    """

    def __init__(self, backbone: nn.Module, fusion: nn.Module | None, width: int) -> None:
        super().__init__()
        self.backbone = backbone
        self.fusion = fusion
        self.out_width = width if fusion is None else 2 * width
        self.norm = nn.LayerNorm(self.out_width, eps=1e-6)

    def forward(self, video: Tensor) -> list[Stage]:
        """Return the backbone's stages for video (B, 3, T, H, W), the last fused and normalized."""
        *earlier_stages, (x, grid) = self.backbone(video)
        x = apply_fusion(self.fusion, x, grid)
        return [*earlier_stages, Stage(self.norm(x), grid)]

    def features(self, video: Tensor) -> Tensor:
        """Return the decoder's input, the fused local tokens, as (B, out_width, t, h, w).

        Args:
            video: RGB (B, 3, T, H, W), uint8 or float in [0, 1].
        """
        return self(video)[-1].volume

    def global_attention(self, video: Tensor) -> Tensor:
        """Return each local token's GLC attention weight on the global token, (B, heads, t, h, w).

        Args:
            video: RGB (B, 3, T, H, W), uint8 or float in [0, 1].
        """
        if not isinstance(self.fusion, GlobalLocalCorrelation):
            raise GlcError("This model has no GLC module: global attention needs MVIT.FUSION glc.")
        x, grid = self.backbone(video)[-1]
        return Stage(self.fusion.global_attention(x, grid), grid).volume


class Decoder(nn.Module):
    """Upsampling transformer blocks with skip connections, then a linear layer to one logit.

    Args:
        width: The channel count of the input tokens.
        out_widths: Each block's output channel count. All four sequences have one entry per block.
        heads: Each block's number of attention heads.
        strides: Each block's upsampling factor along (T, H, W).
        kv_strides: Each block's spatial pooling stride for keys and values.
        mlp_ratio: The MLP's hidden channel count as a multiple of the block's output width.
    """

    def __init__(
        self,
        width: int = 1536,
        out_widths: Sequence[int] = (768, 384, 192, 96),
        heads: Sequence[int] = (8, 4, 4, 2),
        strides: Sequence[Grid] = (SPATIAL_STRIDE, SPATIAL_STRIDE, SPATIAL_STRIDE, TEMPORAL_STRIDE),
        kv_strides: Sequence[int] = (2, 4, 8, 16),
        mlp_ratio: float = 4.0,
    ) -> None:
        super().__init__()
        self.blocks = nn.ModuleList()
        for out_width, head_count, stride, kv_stride in zip(
            out_widths, heads, strides, kv_strides, strict=True
        ):
            self.blocks.append(
                Block(
                    width,
                    head_count,
                    out_width=out_width,
                    hidden_width=int(out_width * mlp_ratio),
                    q_stride=stride,
                    kv_stride=(1, kv_stride, kv_stride),
                    upsample=True,
                )
            )
            width = out_width
        self.classifier = nn.Linear(width, 1)

    def forward(self, stages: Sequence[Stage]) -> Tensor:
        """Return logits (B, T, h, w) on the last stage's grid multiplied by all `strides`.

        Args:
            stages: The encoder's output, highest resolution first. The last stage is decoded.
                Any others are skip connections, added after successive blocks in reverse order.
        """
        skips = list(stages[:-1])
        x, grid = stages[-1]
        for block in self.blocks:
            assert isinstance(block, Block)
            x = block(x, grid)
            grid = block.get_output_grid(grid)
            if skips:
                skip, skip_grid = skips.pop()
                if skip_grid != grid:
                    skip = apply_on_grid(skip, skip_grid, partial(interpolate_volume, grid=grid))
                x = x + skip
        return Stage(self.classifier(x), grid).volume[:, 0]


class EncoderModel(VideoModel):
    """The base of the gaze and action networks. An MViT backbone starts from Kinetics-400."""

    encoder: Encoder

    def download_trunk(self) -> Mapping[str, Tensor] | None:
        if not isinstance(self.encoder.backbone, MViT):
            return None
        return dict(MViT_V1_B_Weights.KINETICS400_V1.get_state_dict(check_hash=True))

    def import_trunk(self, tensors: Mapping[str, Tensor]) -> str:
        if not isinstance(self.encoder.backbone, MViT):
            return super().import_trunk(tensors)
        return load_kinetics_weights(self.encoder, tensors)

    def resize_weights(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        if not isinstance(self.encoder.backbone, MViT):
            return tensors
        return resize_mvit_weights(tensors, self.encoder.backbone.patch_grid)

    def get_backbone_layers(self) -> list[list[nn.Parameter]]:
        backbone = self.encoder.backbone
        return backbone.get_layer_parameters() if isinstance(backbone, MViT) else []


class GazeNetwork(EncoderModel, GazeModel):
    """An encoder, a decoder and a softmax over each frame.

    Args:
        encoder: Maps video to a list of `Stage`.
        decoder: Maps those stages to logits (B, T, h, w).
        temperature: Divides the logits before the softmax.
    """

    def __init__(self, encoder: Encoder, decoder: nn.Module, temperature: float = 2.0) -> None:
        super().__init__()
        self.encoder = encoder
        self.decoder = decoder
        self.temperature = temperature

    def forward(self, video: Tensor) -> Tensor:
        """Map RGB video (B, 3, T, H, W) to log-probabilities (B, T, H / 4, W / 4)."""
        return log_softmax_per_frame(self.compute_logits(video), self.temperature)

    def compute_logits(self, video: Tensor) -> Tensor:
        """Return the logits (B, T, H / 4, W / 4), before division by the temperature."""
        return self.decoder(self.encoder(video))
